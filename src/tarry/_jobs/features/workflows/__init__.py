"""Steps, and the workflows that are made of them. `feature.py` has the hooks."""
