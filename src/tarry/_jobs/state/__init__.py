"""Transactions, the job state machine, and the hooks that features implement."""
