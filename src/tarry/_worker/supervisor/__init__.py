"""The process that claims jobs, gives them to children, and stores their outcomes."""
