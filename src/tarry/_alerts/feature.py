"""An app's alert settings, and the alert work of its workers."""

from tarry._alerts.delivery import AlertDelivery
from tarry._alerts.handlers import AlertHandler
from tarry._alerts.stalls import StallDetector
from tarry._core.alerting import PREFIX
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo


class AlertFeature(Feature):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.handlers: list[AlertHandler] = []
        self.stall_limits: dict[str | None, float] = {}

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        delivery = AlertDelivery(self._engine, self.handlers, worker)
        return [
            MaintenanceTask("stalled queues", StallDetector(self._engine, self.stall_limits).step),
            MaintenanceTask("alerts", delivery.step, close=delivery.close),
        ]

    def has_drained(self, worker: WorkerInfo) -> bool:
        return not self._engine.core.store.scan(PREFIX, 1, values=False)
