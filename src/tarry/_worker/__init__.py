"""The worker: a supervisor that talks to the store, and children that run the jobs."""
