"""Grouping, logging and delivering alerts, and noticing stalled queues."""
