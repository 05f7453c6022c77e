"""The alerts of the last 30 days."""

import msgspec

from tarry._alerts.alert import Alert
from tarry._core.core import Core
from tarry._core.ids import new_id
from tarry._stores.contract import Transaction

KEPT_FOR = 30 * 86400
_PREFIX = "alert-history/"
_MAX_TIME = 10**14  # in milliseconds; a key holds the time left until then, so newest sorts first


def add(tx: Transaction, alert: Alert) -> None:
    key = f"{_PREFIX}{_MAX_TIME - int(alert.at.timestamp() * 1000):014d}/{new_id()}"
    tx.put(key, msgspec.json.encode(alert), tx.now + KEPT_FOR)


def recent(core: Core, limit: int = 100) -> list[Alert]:
    """Return the latest alerts, newest first."""
    return [msgspec.json.decode(r.value, type=Alert) for r in core.store.scan(_PREFIX, limit)]
