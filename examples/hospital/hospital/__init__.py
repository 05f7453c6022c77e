"""A hospital's back office, built on tarry. Start reading at `core.py`."""
