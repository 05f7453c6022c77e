"""The workload. Each module has tasks, and the requests by which producers enqueue them."""
