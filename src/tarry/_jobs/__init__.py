"""Tasks, calls and jobs: enqueueing, running and every change of state."""
