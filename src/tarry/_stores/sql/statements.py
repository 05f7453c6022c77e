"""Operations are generators of statements, so one text runs on any connection, sync or async."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Rows = Sequence[Sequence[Any]]

_KEYS_AT_ONCE = 5000


class Statement(NamedTuple):
    sql: str  # with ? for parameters and {jobs} and the like for the namespace's objects
    params: Sequence[Any] = ()
    many: bool = False  # `params` holds one sequence for each execution
    # False lets it travel with later statements. Its rows are then a list that stays empty until
    # a statement that waits has run.
    wait: bool = True
    alone: bool = False  # it is all of its program, so it needs no BEGIN and COMMIT


Program = Generator[Statement, Rows, T]


def only(statement: Statement) -> Program[Rows]:
    return (yield statement)


def key_batches(keys: Sequence[T]) -> Iterator[tuple[Sequence[T], bool]]:
    """As many keys at a time as one statement should get, and whether more follow."""
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        yield keys[start : start + _KEYS_AT_ONCE], start + _KEYS_AT_ONCE < len(keys)


def in_turn(statements: Iterable[Statement]) -> Program[None]:
    """Run the parts of one write. Only the last part travels with later statements.

    A large write is so encoded and sent a part at a time. Neither side then hears nothing from
    the other for so long that it gives up.
    """
    last = None
    for statement in statements:
        if last:
            yield last
        last = statement
    if last:
        yield last._replace(wait=False)


def run(program: Program[T], execute: Callable[[Statement], Rows]) -> T:
    try:
        statement = next(program)
        while True:
            statement = program.send(execute(statement))
    except StopIteration as stop:
        result: T = stop.value
        return result


def numbered(sql: str) -> tuple[str, list[str]]:
    """For PostgreSQL: the text with $1 and so on, and each parameter's element type or ""."""
    first, *rest = sql.split("?")
    text = first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))
    return text, re.findall(r"\?(?:::(\w+)\[])?", sql)


class Names(dict[str, str]):
    """Expands {jobs} to the quoted name of this namespace's table."""

    def __init__(self, namespace: str, quote: str, schema: str = "") -> None:
        self.prefix = "tarry_" if namespace == "default" else f"tarry_{namespace}_"
        self._quote = quote
        self._schema = f"{schema}." if schema else ""

    def __missing__(self, name: str) -> str:
        return f"{self._schema}{self._quote}{self.prefix}{name}{self._quote}"
