"""Calls through a breaker."""

import contextvars

import pytest

import tarry


def fail(breaker, times=1, error=None):
    error = error or OSError("down")
    for _ in range(times):
        with pytest.raises(type(error)), breaker:
            raise error


def admits(breaker):
    try:
        with breaker:
            return True
    except tarry.CircuitOpen:
        return False


def begin(breaker):
    """Start a call as another caller. Return what ends it, or None if it is refused."""
    context = contextvars.Context()
    try:
        context.run(breaker.__enter__)
    except tarry.CircuitOpen:
        return None
    return lambda error=None: context.run(breaker.__exit__, None, error, None)
