"""Checking the `on`, `backoff` and functions that guards and tasks are given."""

from collections.abc import Callable, Sequence

from tarry._core import callables, checks
from tarry._core.checks import Duration
from tarry._errors import CircuitOpen, ConfigError, InvalidArgument, TarryError

Backoff = Duration | Sequence[Duration] | Callable[[int], Duration]
Errors = type[BaseException] | Sequence[type[BaseException]]
Matcher = Callable[[BaseException], bool]


class JobSignal(TarryError):
    """Says what should happen to a job, and so has to pass through any guard inside it."""


def waits(backoff: Backoff) -> Callable[[int], Duration]:
    """The wait after each failed attempt, counted from 1."""
    if callable(backoff):
        return backoff
    given = backoff if isinstance(backoff, Sequence) and not isinstance(backoff, str) else [backoff]
    listed = [checks.seconds(wait, "backoff") for wait in given]
    if not listed:
        raise InvalidArgument("backoff must not be an empty list")
    return lambda attempt: listed[min(attempt, len(listed)) - 1]


def matcher(on: Errors | Matcher, what: str) -> Matcher:
    if callable(on) and not isinstance(on, type):
        return on
    kinds = tuple(on) if isinstance(on, Sequence | set | frozenset) else (on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise InvalidArgument(f"{what} must be exception classes or a function, got {on!r}")
    return lambda error: isinstance(error, kinds)


def failures(on: Errors | Matcher) -> Matcher:
    """Like `matcher`, but never true for a cancellation, a job signal or `CircuitOpen`."""
    matches = matcher(on, "on")

    def is_failure(error: BaseException) -> bool:
        return any(
            isinstance(leaf, Exception)
            and not isinstance(leaf, JobSignal | CircuitOpen)
            and matches(leaf)
            for leaf in leaves(error)
        )

    return is_failure


def leaves(error: BaseException) -> list[BaseException]:
    """The error itself, or those that a task group has gathered."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def is_async(function: object, guard: str) -> bool:
    """Whether a guarded function is known to be async. Any other may return a coroutine too."""
    if not callable(function):
        raise InvalidArgument(f"{guard} needs a function, got {function!r}")
    if callables.is_generator(function):
        raise ConfigError(f"{guard} cannot take {function!r}: calling a generator runs nothing")
    return callables.is_async(function)
