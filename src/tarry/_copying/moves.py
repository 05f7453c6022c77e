"""Copying, exporting and importing.

No store gives a snapshot, and a producer can be neither seen nor stopped. So the source is read
again after it has been copied. The copy is done only when such a reading finds no change.
"""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from tarry._copying import archive, contents, marks
from tarry._copying.archive import ArchiveReader, ArchiveWriter, ExportHeader
from tarry._copying.contents import Item, OnProgress, Tally
from tarry._copying.fingerprint import Fingerprint
from tarry._copying.marks import SourceMark
from tarry._copying.receiver import OnConflict, Receiver, check_target
from tarry._core.ids import new_id
from tarry._errors import InvalidArgument, InvalidState
from tarry._stores.contract import Store, Transaction

CLOCK_TOLERANCE = 5.0
_READINGS = 3  # at most, of a source that keeps changing


class MoveResult(msgspec.Struct):
    source: Tally
    target: Tally
    written: int  # by this command
    conflicts: int
    is_quiet: bool  # the source did not change during its last reading
    is_open: bool  # workers may use the target


def is_empty(store: Store) -> bool:
    is_marked = any(marks.read(store))
    return not (is_marked or store.count() or next(contents.read_records(store), None))


def copy(
    source: Store,
    target: Store,
    progress: OnProgress,
    on_conflict: OnConflict,
    *,
    check_clocks: bool = True,
) -> MoveResult:
    mark = _check_source(source)
    arrived = marks.read(target)[1]
    if mark and not (arrived and arrived.move == mark.move):
        if mark.done:
            raise _has_moved(source, mark)
        mark = None  # that move was given up
    check_target(target, mark.move if mark else None)
    if check_clocks:
        earliest, ahead, latest = source.now(), target.now(), source.now()
        _check_clock(ahead - min(max(ahead, earliest), latest), target, source.description)
    mark = mark or SourceMark(new_id(), target.description)
    _set_mark(source, mark)
    with contextlib.closing(Receiver(target, on_conflict)) as receiver:
        receiver.begin(mark.move, source.description, source.now())
        for _ in range(_READINGS):
            reading = _Reading(source, progress, pauses=True)
            receiver.receive(reading.items("Copying"))
            if is_quiet := reading.is_current():
                break
        progress("Counting", 0, None)
        counted = receiver.compare(reading.tally)
        if is_quiet:
            _set_mark(source, SourceMark(mark.move, mark.target, done=True), replaces=mark)
        receiver.finish(done=is_quiet)
        return _result(receiver, reading.tally, counted, is_quiet)


def export(source: Store, path: Path, progress: OnProgress, *, move: bool) -> tuple[Tally, bool]:
    """Return what the file holds, and whether the source was quiet."""
    _check_replaceable(path)
    mark = _check_source(source)
    if move:
        mark = mark or SourceMark(new_id(), f"the file {path.name}")
    move_id = mark.move if move and mark else new_id()
    for attempt in range(1, _READINGS + 1):
        header = ExportHeader(
            "tarry export", archive.VERSION, move_id, source.description, source.now()
        )
        with contextlib.closing(ArchiveWriter(path, header)) as writer:
            if move and mark:  # only now, because the path may be wrong
                _set_mark(source, mark)
            reading = _Reading(source, progress, pauses=move)
            writer.write(reading.items("Exporting"))
            if (is_quiet := reading.is_current()) or attempt == _READINGS:
                if move and mark:
                    _set_mark(source, SourceMark(move_id, mark.target, done=True), replaces=mark)
                writer.finish(reading.tally, awaits_more=move and not is_quiet)
                break
    return reading.tally, is_quiet


def import_(
    path: Path,
    target: Store,
    progress: OnProgress,
    on_conflict: OnConflict,
    *,
    check_clocks: bool = True,
) -> MoveResult:
    with path.open("rb") as file:
        reader = ArchiveReader(file, str(path))
        total = sum(1 for _ in _reporting(reader.items(), progress, "Checking the file", None))
        header, end = reader.header, reader.end
        assert end
        check_target(target, header.move)
        if (mark := marks.read(target)[1]) and mark.as_of > header.as_of:
            raise InvalidState(f"{target.description} holds a later copy than {path}")
        if check_clocks:  # the file's age is unknown, so only a clock that is behind shows
            _check_clock(min(target.now() - header.as_of, 0), target, header.source)
        with contextlib.closing(Receiver(target, on_conflict)) as receiver:
            receiver.begin(header.move, header.source, header.as_of)
            receiver.receive(_reporting(reader.items(), progress, "Importing", total))
            progress("Counting", 0, None)
            counted = receiver.compare(end.tally)
            receiver.finish(done=not end.awaits_more)
            return _result(receiver, end.tally, counted, not end.awaits_more)


def _result(receiver: Receiver, source: Tally, target: Tally, is_quiet: bool) -> MoveResult:
    is_open = receiver.stage == "done"
    return MoveResult(source, target, receiver.written, receiver.conflicts, is_quiet, is_open)


def _check_source(source: Store) -> SourceMark | None:
    mark, as_target = marks.read(source)
    marks.check_complete(source, as_target)
    marks.check_no_workers(source)
    return mark


def _has_moved(source: Store, mark: SourceMark) -> InvalidState:
    return InvalidState(
        f"the jobs of {source.description} have moved to {mark.target}, so a second copy would "
        "run them twice. If that store is not in use, undo the move with `tarry reopen`"
    )


def _set_mark(source: Store, mark: SourceMark, replaces: SourceMark | None = None) -> None:
    def decide(tx: Transaction) -> None:
        stored = marks.decode(tx.records.get(marks.SOURCE), SourceMark)
        if stored and stored.done and stored.move != mark.move:
            raise _has_moved(source, stored)
        if replaces and not (stored and stored.move == replaces.move):
            raise InvalidState(f"another command has reopened or moved {source.description}")
        if not (stored and stored.done):
            tx.put(marks.SOURCE, msgspec.json.encode(mark))

    source.transact(decide, records=[marks.SOURCE])


class _Reading:
    def __init__(self, source: Store, progress: OnProgress, pauses: bool) -> None:
        self._source, self._progress, self._pauses = source, progress, pauses
        self.tally, self._fingerprint = Tally(), Fingerprint()

    def items(self, activity: str) -> Iterator[Item]:
        items = contents.read_all(self._source, self._progress, activity, self._on_listed)
        return self.tally.counting(self._fingerprint.adding(items))

    def _on_listed(self, queues: set[str]) -> None:
        # A worker sends a heartbeat before it claims. So it is seen here, or it finds the pauses.
        if self._pauses:
            marks.pause(self._source, queues, marks.SOURCE_PAUSE)
        marks.check_no_workers(self._source)

    def is_current(self) -> bool:
        """After `items` has ended: whether the source still holds just those."""
        source, tally = self._source, self.tally
        # Counting is quick. At the end it finds a job that came while the others were compared.
        is_same = (
            tally.has_jobs(source.count())
            and self._fingerprint.matches(source, self._progress, tally.by_state().total())
            and tally.has_jobs(source.count())
        )
        marks.check_no_workers(source)
        return is_same


def _check_clock(ahead: float, target: Store, source: str) -> None:
    """Times cannot be shifted: some are users' own, and some are inside encrypted data."""
    if abs(ahead) > CLOCK_TOLERANCE:
        side, effect = ("ahead of", "early") if ahead > 0 else ("behind", "late")
        raise InvalidState(
            f"the clock of {target.description} is {abs(ahead):,.0f} s {side} that of {source}, "
            f"so delays and sleeps would end that much too {effect}. Correct the wrong clock, or "
            "accept that with --ignore-clocks"
        )


def _reporting(
    items: Iterable[Item], progress: OnProgress, activity: str, total: int | None
) -> Iterator[Item]:
    for done, item in enumerate(items, 1):
        yield item
        progress(activity, done, total)


def _check_replaceable(path: Path) -> None:
    """A slip of the hand must not replace the database, or any file but an older export."""
    if path.exists() and not (path.is_file() and path.stat().st_size == 0):
        with contextlib.suppress(InvalidArgument):
            if path.is_file():
                with path.open("rb") as file:
                    ArchiveReader(file, str(path))
                return
        raise InvalidArgument(f"{path} exists and is not an export, so it is not replaced")
