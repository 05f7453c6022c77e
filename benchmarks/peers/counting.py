"""Asking a peer's PostgreSQL tables how many of its jobs have succeeded."""

import functools

import psycopg

from benchmarks.stopwatch import URL


@functools.cache
def _connection():
    return psycopg.connect(URL, autocommit=True)


def count_of(select):
    return _connection().execute(select).fetchone()[0]
