"""The duty of every worker: keep its code's schedules in the store, and fire all that are due."""

import logging
from collections.abc import Collection, Mapping
from functools import partial
from time import monotonic

from tarry._alerts.presence import Presence
from tarry._core.alerting import post_alert, span
from tarry._cron import records
from tarry._cron.agenda import Agenda, Feed
from tarry._cron.declarations import Declarations
from tarry._cron.firing import fire
from tarry._cron.records import CHANGES, CHANNEL, PREFIX, Stored
from tarry._errors import StoreUnavailable
from tarry._jobs.change import Change
from tarry._jobs.engine import Engine
from tarry._jobs.feature import WorkerInfo

log = logging.getLogger("tarry")

LATE_AFTER = 10.0
OVERDUE_AFTER = 60.0
FORGET_AFTER = 30 * 86400.0
_LATE_AT_START = 1.0  # a tick that a starting worker finds was not a hiccup: nobody was there
_RETRY_AFTER = 60.0
_POLL = 1.0


class Scheduler:
    def __init__(self, engine: Engine, declared: Declarations, worker: WorkerInfo) -> None:
        self._engine, self._declared, self._fires = engine, declared, worker.cron
        self._store = store = engine.core.store
        self._presence = Presence(store, "schedule-release/", worker)
        self._feed, self._agenda = Feed(store), Agenda()
        self._releases: dict[str, str | None] = {}  # of each stored schedule; "" if undeclared
        self._live: set[str] = set()
        self._release = ""  # that this worker has declared
        self._tolerance = _LATE_AT_START
        self._started = monotonic()

    def step(self) -> float:
        try:
            return self._step()
        except Exception:
            self._feed.rewind()  # it may have stopped between reading a change and acting on it
            raise

    def close(self) -> None:
        self._presence.withdraw()
        self._store.publish(CHANNEL)

    def _step(self) -> float:
        self._show()
        news = self._feed.news(self._releases)
        if not (news or self._releases or self._declared.by_name):
            self._tolerance = LATE_AFTER
            return _POLL
        now = self._store.now()
        self._note(news, now)
        self._reconcile(news.keys(), now)
        for batch in records.batches(self._agenda.take(now)):
            self._attend(batch, now, now - self._tolerance)
            self._show()
        self._tolerance = LATE_AFTER
        first = self._agenda.first()
        return _POLL if first is None else min(first - self._store.now(), _POLL)

    def _show(self) -> None:
        if self._declared.by_name:
            self._presence.show(self._declared.release.encode())

    def _note(self, schedules: Mapping[str, Stored | None], now: float) -> None:
        for name, stored in schedules.items():
            if stored is None:
                self._releases.pop(name, None)
            else:
                self._releases[name] = stored.release if stored.undeclared is None else ""
            self._agenda.set(name, self._wake_time(stored, now) if stored else None)

    def _wake_time(self, stored: Stored, now: float) -> float | None:
        if stored.undeclared is not None:
            return stored.undeclared + FORGET_AFTER
        if stored.paused is not None:
            return None
        if not self._fires:
            overdue = stored.due + OVERDUE_AFTER
            return overdue if overdue > now else now + OVERDUE_AFTER / 2
        if stored.behind and stored.unfinished:  # the end of that run brings on the next
            return stored.rule.timing.next(now - stored.rule.offset) + stored.rule.offset
        return stored.due

    def _reconcile(self, changed: Collection[str], now: float) -> None:
        """A starting worker's rules win. When a release's last worker goes, others take over."""
        mine, release = self._declared.by_name, self._declared.release
        live = {release, *(note.decode() for note in self._presence.others())}
        starting = release != self._release
        names = {*self._releases, *mine} if starting or live != self._live else changed
        valid = {release} if starting else live
        claims = [n for n in names if n in mine and self._releases.get(n) not in valid]
        orphans = [n for n in names if n not in mine and self._releases.get(n)]
        orphans = [n for n in orphans if self._releases[n] not in live]

        def claim(batch: list[str], change: Change) -> dict[str, Stored]:
            records.announce(change, batch)
            return {name: mine[name].put(change, release) for name in batch}

        def disown(batch: list[str], change: Change) -> dict[str, Stored]:
            found = {name: s for name in batch if (s := change.load(PREFIX + name, Stored))}
            for name, stored in found.items():
                if stored.release == self._releases[name] and stored.undeclared is None:
                    stored.undeclared = change.now
                    change.store(PREFIX + name, stored)
                    records.announce(change, [name])
            return found

        for decide, chosen in ((claim, claims), (disown, orphans)):
            for batch in records.batches(sorted(chosen)):
                keys = [CHANGES, *(PREFIX + name for name in batch)]
                self._note(self._engine.change(partial(decide, batch), records=keys), now)
                self._show()
        if claims or orphans:
            self._store.publish(CHANNEL)
        if starting:
            self._warn()
        self._live, self._release = live, release

    def _warn(self) -> None:
        names = {d.rule.timing: name for name, d in self._declared.by_name.copy().items()}
        for timing, name in names.items():
            for warning in timing.warnings():
                log.warning("Schedule %s (%s): %s", name, timing.cron, warning)

    def _attend(self, names: list[str], now: float, late_before: float) -> None:
        try:
            found = fire(self._engine, names, now, late_before) if self._fires else {}
            self._note(found, now)
            if rest := [n for n in names if n not in found or found[n].undeclared is not None]:
                keys = [PREFIX + name for name in rest]
                self._note(self._engine.change(partial(self._look_after, rest), records=keys), now)
        except StoreUnavailable:
            raise
        except Exception:
            if len(names) > 1:  # one schedule's trouble must not hold up the others
                for name in names:
                    self._attend([name], now, late_before)
                return
            log.exception("Could not fire schedule %s", names[0])
            self._agenda.set(names[0], now + _RETRY_AFTER)

    def _look_after(self, names: list[str], change: Change) -> dict[str, Stored | None]:
        """Forget what has long been undeclared, and report what no worker fires."""
        found = {name: change.load(PREFIX + name, Stored) for name in names}
        for name, stored in found.items():
            if stored is None:
                if name in self._declared.by_name:
                    found[name] = self._declared.by_name[name].put(change, self._release)
                    records.announce(change, [name])
            elif stored.undeclared is not None:
                if change.now >= stored.undeclared + FORGET_AFTER:
                    records.erase(change, name, stored)
                    found[name] = None
            elif self._is_neglected(stored, change.now):
                stored.reported = stored.tick
                change.store(PREFIX + name, stored)
                message = (
                    f"schedule {name} is {span(change.now - stored.due)} overdue: "
                    "no worker fires it, as when all have --no-cron"
                )
                post_alert(change.tx, "schedule_missed", name, message)
        return found

    def _is_neglected(self, stored: Stored, now: float) -> bool:
        # After downtime, the workers that do fire may still be starting.
        settled = monotonic() - self._started >= OVERDUE_AFTER
        return settled and stored.is_overdue(now, OVERDUE_AFTER) and stored.reported != stored.tick
