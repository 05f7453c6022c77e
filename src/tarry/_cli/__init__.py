"""The `tarry` command."""
