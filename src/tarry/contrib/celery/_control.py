"""A worker's answers to `inspect` and `control`."""

import logging
import signal
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import psutil
from celery import states
from celery.utils.functional import maybe_list
from celery.utils.time import rate
from celery.worker.control import Panel
from kombu import matcher, serialization

from tarry._jobs.model.metadata import JobMetadata
from tarry._jobs.model.worker_record import registered
from tarry._jobs.state.engine import Engine
from tarry._jobs.state.lifecycle import worker_of
from tarry._stores.contract import JobFilter, JobRow, State
from tarry.contrib.celery import _mailbox, _revocation
from tarry.contrib.celery._feature import is_celery_job, task_key
from tarry.contrib.celery._lifecycle import close_django_connections
from tarry.contrib.celery._message import TaskMessage, key_of
from tarry.contrib.celery._node import CeleryNode, live_nodes

log = logging.getLogger("tarry")

MOST_LISTED = 1000
# Celery's own handlers for these need nothing of its worker.
_FROM_CELERY = frozenset(
    {"ping", "registered", "dump_tasks", "conf", "dump_conf", "report", "clock"}
)


class ControlCommands:
    """Each public method is the command of that name."""

    def __init__(
        self,
        celery: Any,
        engine: Engine,
        node: CeleryNode,
        runs: Mapping[str, int],
        apply_rates: Callable[[], None],
        can_exit: bool,
    ) -> None:
        self._celery, self._engine, self._node = celery, engine, node
        self._runs, self._apply_rates, self._can_exit = runs, apply_rates, can_exit
        self._started = time.monotonic()

    def _info(self, row: JobRow, safe: bool = False) -> dict[str, Any] | None:
        if (message := TaskMessage.unpack(self._engine.core, row.payload)) is None:
            return None
        headers, running = message.headers, row.state is State.RUNNING
        args, kwargs = headers.get("argsrepr"), headers.get("kwargsrepr")
        if not safe and message.content_type == "application/json":
            args, kwargs, _ = message.load_call({message.content_type})
        route = message.properties.get("delivery_info", {})
        delivery = {"priority": message.properties.get("priority"), "redelivered": False, **route}
        task = self._celery.tasks.get(row.task)
        return {
            "id": headers["id"],
            "name": headers.get("shadow") or row.task,
            "args": args,
            "kwargs": kwargs,
            "type": row.task,
            "hostname": self._node.name,
            "time_start": row.started_at if running else None,
            "acknowledged": running and not (task and task.acks_late),
            "delivery_info": delivery,
            "worker_pid": None,
            "eta": headers.get("eta"),
        }

    def _listed(self, rows: list[JobRow], safe: bool = False) -> list[dict[str, Any]]:
        whole = self._engine.core.store.get([row.id for row in rows]) if rows else {}
        return [info for job_id in sorted(whole) if (info := self._info(whole[job_id], safe))]

    def _waiting(self, *wanted: State) -> list[JobRow]:
        """No worker holds a job that waits. The first worker of its queue lists it."""
        store, node = self._engine.core.store, self._node
        earlier = [other for other in live_nodes(store) if other.id < node.id]
        rows = [
            row
            for queue in node.queues or store.count()
            if not any(other.serves(queue) for other in earlier)
            for state in wanted
            for row in store.find(JobFilter(state, queue), MOST_LISTED)
        ]
        return [row for row in rows if is_celery_job(JobMetadata.load(row.metadata))][:MOST_LISTED]

    def _slots(self) -> int:
        workers = registered(self._engine.core.store)
        return sum(worker.slots for worker in workers if worker.id == self._node.id)

    def _claimed(self) -> tuple[list[JobRow], list[JobRow]]:
        """Its jobs: those that have a process, and those that it has prefetched."""
        rows = _revocation.running_jobs(self._engine.core.store)
        own = [row for row in rows if worker_of(row.token or "") == self._node.id]
        own.sort(key=lambda row: (row.started_at or 0, -row.priority, row.queued_at))
        slots = self._slots()
        return own[:slots], own[slots:]

    def active(self, safe: bool = False, **_: Any) -> list[dict[str, Any]]:
        return self._listed(self._claimed()[0], safe)

    def reserved(self, **_: Any) -> list[dict[str, Any]]:
        return self._listed(self._claimed()[1] + self._waiting(State.READY, State.WAITING))

    def scheduled(self, **_: Any) -> list[dict[str, Any]]:
        requests = self._listed(self._waiting(State.SCHEDULED))
        return [{"eta": request["eta"], "priority": 6, "request": request} for request in requests]

    def query_task(self, ids: Any, **_: Any) -> dict[str, Any]:
        found = [("active", info) for info in self.active()]
        found += [("reserved", info) for info in self.reserved()]
        found += [("scheduled", entry["request"]) for entry in self.scheduled()]
        return {info["id"]: (state, info) for state, info in found if info["id"] in maybe_list(ids)}

    def revoked(self, **_: Any) -> list[str]:
        revocations = _revocation.Revocations(self._engine)
        revocations.refresh()
        return revocations.task_ids()

    def active_queues(self, **_: Any) -> list[dict[str, Any]]:
        known = self._celery.amqp.queues
        return [
            known[name].as_dict(recurse=True) if name in known else {"name": name}
            for name in self._node.queues or known
        ]

    def stats(self, **_: Any) -> dict[str, Any]:
        store, process = self._engine.core.store, psutil.Process()
        slots = self._slots()
        tasks, cpu = self._celery.tasks, process.cpu_times()
        return {
            "total": {name: count for name, count in dict(self._runs).items() if name in tasks},
            "pid": process.pid,
            "clock": str(self._celery.clock),
            "uptime": round(time.monotonic() - self._started),
            "pool": {"implementation": "tarry", "max-concurrency": slots},
            "broker": {"transport": "tarry", "hostname": store.description},
            "prefetch_count": slots,
            "rusage": {"utime": cpu.user, "stime": cpu.system},
        }

    def revoke(self, task_id: Any, **_: Any) -> dict[str, str]:
        """The sender has cancelled the jobs. Only a worker is sure to know the result backend."""
        rows = _revocation.running_jobs(self._engine.core.store)
        running = {task_key(JobMetadata.load(row.metadata)) for row in rows}
        backend, ids = self._celery.backend, maybe_list(task_id) or []
        for one in ids if self._celery.conf.result_backend else ():
            waits = backend.get_state(one) in (states.PENDING, states.RETRY)
            if waits and key_of(one) not in running:
                backend.mark_as_revoked(one, "revoked")
        return {"ok": f"tasks {set(ids)} flagged as revoked"}

    terminate = revoke

    def revoke_by_stamped_headers(
        self, headers: Any, terminate: bool = False, **_: Any
    ) -> dict[str, str]:
        how = "revoked" if terminate else "flagged as revoked, but not terminated"
        return {"ok": f"headers {headers} {how}"}

    def rate_limit(self, task_name: str, rate_limit: Any, **_: Any) -> dict[str, str]:
        if task_name not in self._celery.tasks:
            return {"error": "unknown task"}
        try:
            rate(rate_limit)
        except (ValueError, KeyError) as error:
            return {"error": f"Invalid rate limit string: {error!r}"}
        self._celery.tasks[task_name].rate_limit = rate_limit
        self._apply_rates()
        return {"ok": "the rate limit is set" if rate_limit else "the rate limit is removed"}

    def shutdown(self, **_: Any) -> dict[str, str]:
        if not self._can_exit:
            return {"error": "this worker runs inside another program"}
        signal.raise_signal(signal.SIGTERM)
        return {"ok": "shutting down"}


class ControlResponder:
    def __init__(self, celery: Any, engine: Engine, node: CeleryNode, own: ControlCommands) -> None:
        self._celery, self._core, self._node, self._own = celery, engine.core, node, own
        self._accept = serialization.prepare_accept_content(celery.conf.accept_content)
        self._seen: set[str] | None = None

    def step(self) -> float:
        letters = _mailbox.commands(self._core)
        # Commands from before its start, such as `shutdown`, are not for this worker.
        new = letters.keys() - self._seen if self._seen is not None else set()
        self._seen = set(letters)
        for key in sorted(new):
            try:
                self._handle(letters[key].load(self._accept))
            except Exception:
                log.exception("Could not handle a control command")
            close_django_connections()
        return 1.0 if self._core.store.pushes else 0.2

    def _handle(self, command: dict[str, Any]) -> None:
        name = self._node.name_among(live_nodes(self._core.store))
        pattern, kind = command.get("pattern"), command.get("matcher")
        if command.get("destination") and name not in command["destination"]:
            return
        if pattern and kind and not matcher.match(name, pattern, kind):
            return
        try:
            answer = self._answer(command["method"], command.get("arguments") or {}, name)
        except Exception as error:
            log.exception("The control command %s has failed", command["method"])
            answer = {"error": repr(error)}
        if to := command.get("reply_to"):
            content = serialization.dumps({name: answer}, self._celery.conf.task_serializer)
            letter = _mailbox.Letter.of(*content)
            letter.ticket = command["ticket"]
            _mailbox.send_reply(self._core, to["routing_key"], letter)

    def _answer(self, method: str, arguments: dict[str, Any], name: str) -> Any:
        handler = Panel.data.get(method)
        if handler and (method in _FROM_CELERY or handler.__module__ != Panel.__module__):
            return handler(SimpleNamespace(app=self._celery, hostname=name), **arguments)
        if own := not method.startswith("_") and getattr(self._own, method, None):
            return own(**arguments)
        log.warning("The control command %s is not supported", method)
        return {"error": f"tarry does not support the command {method}"}
