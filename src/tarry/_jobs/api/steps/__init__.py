"""Steps inside a running job. `_jobs/features/workflows/` stores them."""
