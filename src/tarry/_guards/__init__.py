"""Locks, breakers and retrying."""
