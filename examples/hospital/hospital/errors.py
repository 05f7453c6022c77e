"""Errors whose text is written for staff. The page shows no other error's text."""

import tarry


class Conflict(Exception):
    """The request no longer fits the data, which someone else may have changed."""


class Outage(Exception):
    """Another system does not work at the moment. A job is tried again."""


class Refused(tarry.Abort):
    """Another system said no, and would say it again. A job fails at once."""
