"""What a worker does with a claimed job: admit it, run it, and store its outcome."""
