"""Integrations with frameworks. Each module needs its own framework and no other."""
