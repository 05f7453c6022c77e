"""A cache that loads each missing value once across the cluster.

Start with `read.py`, which is what one caller does. On a miss it runs a `load.py` for all the
callers in its process. `entries.py` has the records that coordinate the processes.
"""
