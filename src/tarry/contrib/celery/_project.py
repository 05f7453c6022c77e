"""One Celery app on tarry: its tasks and schedules as tarry's, and its part of a worker."""

import contextlib
import logging
import math
import os
import threading
from collections.abc import Callable
from typing import Any

from celery.utils.nodenames import worker_direct
from celery.utils.time import rate

from tarry._app import App
from tarry._errors import StoreUnavailable
from tarry._jobs.api.call import Call
from tarry._jobs.api.run import CURRENT
from tarry._jobs.features.limit_rules import Rate
from tarry._jobs.model.call_settings import CallSettings
from tarry._jobs.state.hooks import Feature
from tarry._jobs.state.maintenance import MaintenanceTask, WorkerInfo
from tarry._stores.contract import Success
from tarry.contrib.celery import _beat, _bindings, _check, _chords, _mailbox
from tarry.contrib.celery._apps import CeleryOptions, new_app, shared_app, store_url
from tarry.contrib.celery._backend import StoreBackend
from tarry.contrib.celery._beat_leader import BeatLeader
from tarry.contrib.celery._control import ControlCommands, ControlResponder
from tarry.contrib.celery._feature import CeleryJobs
from tarry.contrib.celery._follow_up import follow_up
from tarry.contrib.celery._lifecycle import WorkerSignals
from tarry.contrib.celery._message import FOLLOW_UP_TASK, URGENT, TaskMessage, key_of
from tarry.contrib.celery._node import CeleryNode, live_nodes
from tarry.contrib.celery._outbox import Outbox
from tarry.contrib.celery._running import TaskRunner
from tarry.contrib.celery._writes import JOIN_TASK

log = logging.getLogger("tarry")

_OWN_ATTEMPTS = 10
_GRACE = 7 * 86400.0  # Celery waits without a limit
_SHORTEST_RATE_PERIOD = 0.1
_COUNT_WORKERS_EVERY = 2.0


class Project(Feature):
    def __init__(self, celery: Any, app: App, options: CeleryOptions) -> None:
        self.celery, self.app, self._engine, self._options = celery, app, app._engine, options
        self._signals = WorkerSignals(celery)
        self._runner: TaskRunner | None = None
        self._functions: dict[str, Callable[..., Any]] = {}
        self._rates: dict[str, Rate | None] = {}
        self._rates_lock = threading.Lock()
        self._workers = 1  # that share this one's queues
        self._entries: dict[str, Any] = {}  # of `beat_schedule`, for tarry's cron
        self._other_entries: dict[str, Any] = {}
        self._is_loaded = self._in_command = self._is_serving = False

    @classmethod
    def of(cls, celery: Any) -> "Project":
        project: Project | None = getattr(celery, "_tarry_project", None)
        if project is None:
            url = store_url(celery.conf.broker_read_url)
            options = CeleryOptions.of(celery.conf.broker_transport_options)
            app = shared_app(url, options)
            if any(isinstance(feature, cls) for feature in app._engine.features):
                app = new_app(url, options)  # two Celery apps have tasks of the same names
            project = celery._tarry_project = cls(celery, app, options)
            app._engine.features.append(project)
        if celery.finalized:
            project._define_tasks()
        return project

    # Loading

    def on_load(self, for_worker: bool) -> None:
        if self._is_loaded:
            return
        self._is_loaded, self._in_command = True, for_worker
        if for_worker:
            self._signals.before_tasks()
            self._engine.on_start.insert(0, self._signals.child_started)
            self._engine.on_stop.append(self._signals.child_stopping)
        self.celery.loader.init_worker()
        self.celery.finalize()
        self._define_tasks()
        self._define_schedules()

    def _define_tasks(self) -> None:
        if self._runner is None:
            self._runner = TaskRunner(self.celery, self._engine, self._signals.hostname)
            self._define_own_tasks(self._runner)
        for name in self.celery.tasks.keys() - self._functions.keys():
            self._functions[name] = _function_for(self._runner.run, name)
            self._define(self.celery.tasks[name])

    def _define(self, task: Any) -> None:
        self._rates[task.name] = limit = self._rate_of(task)
        options = {
            "name": task.name,
            "queue": self.celery.conf.task_default_queue,
            "attempts": 1,  # a retry of Celery's adds an attempt
            "isolate": True,
            "timeout": task.time_limit or None,
            "keep": self._options.keep,
            "rate": limit,
        }
        self._engine.tasks.define(self._functions[task.name], options, internal=True)

    def _rate_of(self, task: Any) -> Rate | None:
        """Celery's limit is for each worker, and tarry's for all of them together."""
        per_second = 0 if self.celery.conf.worker_disable_rate_limits else rate(task.rate_limit)
        if not per_second:
            return None
        count = math.ceil(per_second * _SHORTEST_RATE_PERIOD)
        return Rate(count * self._workers, count / per_second)

    def _apply_rates(self) -> None:
        with self._rates_lock:
            for name, before in list(self._rates.items()):
                if self._rate_of(task := self.celery.tasks[name]) != before:
                    self._define(task)

    def _define_own_tasks(self, runner: TaskRunner) -> None:
        celery, engine = self.celery, self._engine

        def sending(work: Callable[[Outbox], None]) -> Success:
            """What the work sends is stored with the job's success, so exactly once."""
            run = CURRENT.get()
            celery.set_current()
            box = Outbox(engine, run._job.queue)
            box.holds_every_job = True
            work(box)
            result = engine.core.cipher.seal(b"null")
            return Success(run.id, run._token, result, self._options.keep, box.attachment())

        def follow_up_on(job_id: str) -> Any:
            return sending(lambda box: follow_up(celery, engine, runner, job_id, box))

        def join_chord(group: str) -> Any:
            def work(box: Outbox) -> None:
                message = TaskMessage.unpack(engine.core, CURRENT.get()._job.payload)
                assert message is not None
                box.message, backend = message, celery.backend
                if not isinstance(backend, StoreBackend):  # only the members have that backend
                    backend = StoreBackend(celery, engine.core.url)
                with _chords.as_last_member(celery, message):
                    joined = _chords.join(backend, group, message.load_body(runner.accept))
                box.writes.joined = joined

            return sending(work)

        def tick(entry: str) -> Any:
            def work(_: Outbox) -> None:
                found = self._entries.get(entry)  # a deploy may have removed it
                if found and _beat.is_due(celery, found, CURRENT.get()):
                    _beat.EntrySender(celery, lazy=True).send(found)

            return sending(work)

        own = {FOLLOW_UP_TASK: follow_up_on, JOIN_TASK: join_chord, _beat.TICK_TASK: tick}
        for name, function in own.items():
            options = {"name": name, "attempts": _OWN_ATTEMPTS, "isolate": True}
            options |= {"keep": self._options.keep, "queue": celery.conf.task_default_queue}
            engine.tasks.define(function, options, internal=True)

    def _define_schedules(self) -> None:
        if _beat.has_own_scheduler(self.celery):
            return
        task = self._engine.tasks[_beat.TICK_TASK]
        for name, entry in _beat.entries(self.celery).items():
            if (timing := _beat.timing(entry.schedule)) is None:
                self._other_entries[name] = entry
                continue
            self._entries[name := key_of(name)] = entry
            settings = CallSettings(_beat.queue_of(self.celery, entry), URGENT)
            if isinstance(expires := entry.options.get("expires"), int | float):
                settings.expires_in = expires
            args = task.signature.encode((name,), {})
            call: Call[Any] = Call(self._engine, task.name, task, args, settings)
            timing["overlap"] = True
            self.app.schedule(name, call, **timing)

    # The worker

    def worker_defaults(self) -> dict[str, Any]:
        """Celery's, in place of tarry's."""
        conf, queues = self.celery.conf, self.celery.amqp.queues
        if conf.worker_direct:
            queues.select_add(worker_direct(self._signals.hostname))
        native = {
            task.policy.queue for task in self._engine.tasks.values() if self._is_native(task)
        }
        native |= {declared.rule.queue for declared in self.app._declared.by_name.values()
                   if declared.rule.task != _beat.TICK_TASK}  # fmt: skip
        # A number of greenlets would be far too many processes.
        concurrency = _check.has_pool_of_processes(self.celery) and conf.worker_concurrency
        return {
            "queues": tuple(dict.fromkeys([*queues.consume_from, *sorted(native)])),
            "processes": int(concurrency or os.cpu_count() or 1),
            "threads": 1,
            "prefork": True,
            "grace": _GRACE,
            "max_memory": math.ceil((conf.worker_max_memory_per_child or 0) / 1024),
        }

    def _is_native(self, task: Any) -> bool:
        return task.name not in self._functions and not task.name.startswith("celery.")

    def maintenance_tasks(self, worker: WorkerInfo) -> list[MaintenanceTask]:
        self.on_load(for_worker=False)  # for a worker inside the user's own program
        self._define_tasks()
        celery, engine, store = self.celery, self._engine, self._engine.core.store
        if self._in_command:
            self._signals.set_up_logging()
            for finding in _check.findings(celery):
                log.warning("Celery: %s", finding)
        node = CeleryNode(worker.id, self._signals.hostname, worker.queues)
        known = celery.amqp.queues
        served = [known[n] if n in known else known.new_missing(n) for n in worker.queues or known]
        bindings = _bindings.of_queues(served)
        runs = next(f.runs for f in engine.features if isinstance(f, CeleryJobs))
        commands = ControlCommands(celery, engine, node, runs, self._apply_rates, self._in_command)
        responder = ControlResponder(celery, engine, node, commands)

        def announce() -> float:
            is_first = not node.started
            _bindings.declare(store, [b for b in bindings if is_first or not b.durable])
            node.register(store)
            if is_first and self._in_command:
                self._is_serving = True
                self._signals.ready()
            return _bindings.RENEW_EVERY

        def withdraw() -> None:
            if self._is_serving:
                self._signals.stopping()
            with contextlib.suppress(StoreUnavailable):
                node.deregister(store)
                _bindings.withdraw(store, bindings)

        def count_workers() -> float:
            if any(self._rates.values()):
                others = [n for n in live_nodes(store) if n.id != node.id]
                self._workers = 1 + sum(map(node.shares_queues_with, others))
                self._apply_rates()
            return _COUNT_WORKERS_EVERY

        tasks = [
            MaintenanceTask("Celery node", announce, close=withdraw),
            MaintenanceTask("Celery rate limits", count_workers),
        ]
        if celery.conf.worker_enable_remote_control:
            with contextlib.suppress(StoreUnavailable):
                responder.step()  # so that it answers each command from now on
            tasks.append(MaintenanceTask("Celery control", responder.step, _mailbox.CHANNEL))
        if worker.cron and (self._other_entries or _beat.has_own_scheduler(celery)):
            leader = BeatLeader(celery, self.app, self._other_entries or None, worker.lease)
            tasks.append(MaintenanceTask("Celery beat", leader.step, close=leader.close))
        return tasks

    def close(self) -> None:
        if self._is_serving:
            self._is_serving = False
            self._signals.stopped()


def _function_for(run: Callable[[str, Any, Any], object], name: str) -> Callable[..., Any]:
    def celery_task(args: Any = None, kwargs: Any = None, retries: int = 0) -> Any:
        return run(name, args, kwargs)

    return celery_task
