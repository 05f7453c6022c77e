"""A cache that loads each missing value once across the cluster. `fetch.py` tells the story."""
