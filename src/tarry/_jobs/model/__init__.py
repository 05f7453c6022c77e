"""What is stored about a task and a job."""
