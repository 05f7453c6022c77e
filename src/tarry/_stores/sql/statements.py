"""Operations are generators of statements, so one text runs on any connection, sync or async."""

import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Rows = Sequence[Sequence[Any]]

_KEYS_AT_ONCE = 5000
_SELECTS_AT_ONCE = 100


class Statement(NamedTuple):
    sql: str  # with ? for parameters and {jobs} and the like for the namespace's objects
    params: Sequence[Any] = ()
    many: bool = False  # `params` holds one sequence for each execution
    # With False, it is sent together with later statements. Its rows are then a list that stays
    # empty until a statement that waits has run.
    wait: bool = True
    alone: bool = False  # it is its program's only statement, so it needs no BEGIN and COMMIT


Program = Generator[Statement, Rows, T]


def only(statement: Statement) -> Program[Rows]:
    return (yield statement)


def key_batches(keys: Sequence[T]) -> Iterator[tuple[Sequence[T], bool]]:
    """Split keys into groups for one statement each. Also say whether more groups follow."""
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        yield keys[start : start + _KEYS_AT_ONCE], start + _KEYS_AT_ONCE < len(keys)


def unions(selects: Sequence[Statement]) -> Iterator[Statement]:
    """Join queries, because a driver reads one result faster than many. Only the last one waits."""
    for start in range(0, len(selects), _SELECTS_AT_ONCE):
        some = selects[start : start + _SELECTS_AT_ONCE]
        yield Statement(
            " UNION ALL ".join([select.sql for select in some]),
            [param for select in some for param in select.params],
            wait=start + len(some) == len(selects),
        )


def in_turn(statements: Iterable[Statement]) -> Program[None]:
    """Run the parts of one write. Only the last part is sent together with later statements.

    So a large write is encoded and sent one part at a time. Then neither the client nor the server
    is silent for so long that the other side times out.
    """
    last = None
    for statement in statements:
        if last:
            yield last
        last = statement
    if last:
        yield last._replace(wait=False)


def together(
    programs: Sequence[Program[Any]], last: Callable[[], Program[T]]
) -> Program[list[Any]]:
    """Run programs side by side, so that they share round trips. Return all their results.

    `last` must wait. It ends each round trip, and its latest result comes after the others.
    """
    results: list[Any] = [None] * (len(programs) + 1)
    waiting: dict[int, Any] = dict.fromkeys(range(len(programs)))  # the rows that each gets next
    while waiting:
        answered, waiting = waiting, {}
        for place, rows in answered.items():
            try:
                while not (statement := programs[place].send(rows)).wait:
                    rows = yield statement
                waiting[place] = yield statement._replace(wait=False)
            except StopIteration as stop:
                results[place] = stop.value
        if waiting or results[-1] is None:
            results[-1] = yield from last()
    return results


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
