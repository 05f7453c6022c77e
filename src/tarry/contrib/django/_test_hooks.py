"""Following Django's tests and their transactions. None of this is installed outside tests.

Django has no signal for the start of a test, or for the end of an `atomic()` block in a
`TestCase`. So these hooks wrap methods.
"""

import functools
import unittest
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import django.db
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from tarry._core import test_scopes
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.simulated_transaction import SimulatedTransaction
from tarry.contrib.django import _django_internals as internals

# For each connection: its open blocks by their depth, outermost first.
_blocks: WeakKeyDictionary[Any, dict[int, SimulatedTransaction]] = WeakKeyDictionary()


def innermost_block(connection: Any) -> SimulatedTransaction | None:
    """Return the open `atomic()` block. Those that wrap a whole `TestCase` do not count."""
    return next(reversed(_blocks.get(connection, {}).values()), None)


@functools.cache
def isolate_tests() -> None:
    """Give each test of unittest's runners a scope. tarry's plugin does that under pytest."""
    start, stop = unittest.TestResult.startTest, unittest.TestResult.stopTest

    def start_test(result: Any, test: Any) -> None:
        test_scopes.enter()
        start(result, test)

    def stop_test(result: Any, test: Any) -> None:
        stop(result, test)
        test_scopes.leave()
        if isinstance(test, unittest.TestCase):
            test.addClassCleanup(test_scopes.leave)  # for the jobs of setUpTestData

    unittest.TestResult.startTest = start_test  # type: ignore[method-assign,assignment]
    unittest.TestResult.stopTest = stop_test  # type: ignore[method-assign,assignment]


@functools.cache
def follow_transactions(engine: Engine, alias: str) -> None:
    """Keep a `SimulatedTransaction` for each `atomic()` block on the store's database."""
    enter, leave = transaction.Atomic.__enter__, transaction.Atomic.__exit__

    def is_ours(block: Any) -> bool:
        return bool((block.using or DEFAULT_DB_ALIAS) == alias)

    def enter_block(block: Any) -> None:
        enter(block)
        in_test = engine.inline or engine.core.test_store
        if in_test and is_ours(block) and not internals.wraps_a_test(block):
            connection = connections[alias]
            owns = functools.partial(_is_same, connection)
            simulated = SimulatedTransaction(engine, owns, innermost_block(connection))
            _blocks.setdefault(connection, {})[internals.atomic_depth(connection)] = simulated

    def leave_block(block: Any, *error: Any) -> None:
        connection = transaction.get_connection(block.using)
        simulated = _blocks.get(connection, {}).pop(internals.atomic_depth(connection), None)
        if simulated is None:
            leave(block, *error)
        else:
            _end(simulated, connection, error[0] is not None, lambda: leave(block, *error))

    transaction.Atomic.__enter__, transaction.Atomic.__exit__ = enter_block, leave_block


def _is_same(connection: Any, given: object) -> bool:
    return connection is (connections[DEFAULT_DB_ALIAS] if given is django.db.connection else given)


def _end(
    simulated: SimulatedTransaction, connection: Any, raised: bool, leave: Callable[[], None]
) -> None:
    ended = False

    def end(committed: bool = True) -> None:
        nonlocal ended
        if not ended:
            ended = True
            simulated.end(committed=committed)

    commits = not (raised or internals.will_roll_back(connection))
    if commits and internals.is_real_commit(connection):
        # If the block's exit raises, this tells a failed commit from a failed on_commit callback.
        internals.first_on_commit(connection, end)
    try:
        leave()
        end(commits)
    finally:
        end(committed=False)
    simulated.run_held_jobs()
