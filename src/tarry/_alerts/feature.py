"""An app's alert settings, and the duties that they give its workers."""

from tarry._alerts.delivery import Delivery
from tarry._alerts.handlers import Handler
from tarry._alerts.stalls import StallWatch
from tarry._core.alerting import PREFIX
from tarry._jobs.engine import Engine
from tarry._jobs.feature import Duty, Feature, WorkerInfo


class Alerts(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.handlers: list[Handler] = []
        self.patience: dict[str | None, float] = {}

    def duties(self, worker: WorkerInfo) -> list[Duty]:
        delivery = Delivery(self._engine, self.handlers, worker)
        return [
            Duty("stalled queues", StallWatch(self._engine, self.patience).step),
            Duty("alerts", delivery.step, close=delivery.close),
        ]

    def has_drained(self, worker: WorkerInfo) -> bool:
        return not self._engine.core.store.scan(PREFIX, 1, values=False)
