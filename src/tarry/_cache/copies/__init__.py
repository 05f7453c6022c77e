"""Copies of database rows in cached values, so that a hit makes no query.

A job's argument stores a row as its id. A cached value stores what was loaded. `table.py` has the
stored format, and each other module has the copiers for one kind of row.
"""
