"""One module for each library: its job, its worker command and its way to enqueue."""
