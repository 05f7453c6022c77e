"""Storing files for jobs. A job's payload holds only a file's id, name and size."""
