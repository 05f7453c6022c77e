"""One namespace on every primary of a Redis Cluster: `?partitions=N`.

Each partition is a `SlotStore` in a slot of its own. The cluster moves slots and fails them over.
This package chooses each job's and record's partition, and joins the partitions into one store.
"""
