"""Cron expressions, and the schedules that turn their ticks into jobs."""
