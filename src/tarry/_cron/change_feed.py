"""Following the changes that users and other workers make to schedules."""

from collections.abc import Iterable

import msgspec

from tarry._cron import records
from tarry._cron.records import CHANGES, ChangeLog, StoredSchedule
from tarry._stores.contract import Store
from tarry._stores.partial_outage import partial_lists


class ChangeFeed:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_data: bytes | None = None
        self._last_entry: tuple[str, str] | None = None

    def reset(self) -> None:
        """Make the next `poll` read every schedule."""
        self._last_data = self._last_entry = None

    def poll(self, known: Iterable[str]) -> dict[str, StoredSchedule | None]:
        """Return the schedules that may have changed since the last call. None means deleted."""
        data = self._store.read([CHANGES]).get(CHANGES, b"{}")
        if data == self._last_data:
            return {}
        entries = msgspec.json.decode(data, type=ChangeLog).entries
        if self._last_entry is not None and self._last_entry in entries:
            names = {name for _, name in entries[entries.index(self._last_entry) + 1 :]}
            found = records.read(self._store, names)
        else:
            with partial_lists() as left_out:
                names, found = set(known), records.read_all(self._store)
            if left_out:  # so the others are not deleted, and the next call reads all again
                self.reset()
                return dict(found)
        self._last_data, self._last_entry = data, entries[-1] if entries else None
        return {**dict.fromkeys(names), **found}
