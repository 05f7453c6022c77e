"""The workload. Each module has tasks, and the offers by which producers enqueue them."""
