"""Features that take part in the life of a job, each written once above the store contract."""
