"""What a project uses of Celery that tarry lacks, or does differently."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from celery import signals
from celery.app.defaults import DEFAULTS
from celery.worker.control import Panel

from tarry._errors import TarryError
from tarry._stores import check_address
from tarry.contrib.celery import _beat, _internals
from tarry.contrib.celery._apps import SCHEME, CeleryOptions

_MOST_NAMES = 5


class Finding(NamedTuple):
    subject: str
    problem: str
    advice: str
    unsupported: bool = False  # otherwise it works, but differently

    def __str__(self) -> str:
        return f"{self.subject}: {self.problem} {self.advice}"


# No setting shows whether a project depends on these.
ALWAYS = (
    Finding(
        "priority=",
        "A higher number runs first. On Celery's Redis transport, 0 does.",
        'If you come from Redis, set broker_transport_options = {"tarry": {"priority": '
        '"low_first"}}.',
    ),
    Finding(
        "unknown tasks",
        "A task that a worker does not know waits for one that does. It does not fail.",
        "`tarry status` shows such tasks.",
    ),
    Finding(
        "revoke(terminate=True)",
        "It kills the task's process after one second, whatever `signal` is.",
        "To let a task clean up, give it a soft time limit.",
    ),
    Finding(
        "remote control",
        "add_consumer, cancel_consumer, time_limit, autoscale, the pool commands and events "
        "answer with an error.",
        "Use `tarry queues pause`, or restart the worker with other options.",
    ),
    Finding(
        "options of `celery worker` and `celery beat`",
        "This check does not see your command lines.",
        "The manual's page 'Coming from Celery' translates them.",
    ),
)

_NO_EVENTS = "No events are sent, so Flower and other monitors see nothing.", (
    "Use `tarry dashboard`, its /metrics, or the task signals."
)  # fmt: skip
_OWN_POOL = "tarry's worker does not use it.", "Remove it, or keep a Celery worker for this need."
_OWN_LOG = "The log has tarry's format.", (
    "Use --log-format json, or set up logging in a setup_logging receiver."
)  # fmt: skip
_IN_URL = "Only the URL says how to connect.", "Put the store's options into its URL."

# By setting: the problem, the advice, and whether it is unsupported.
_SETTINGS: dict[str, tuple[str, str, bool]] = {
    "worker_send_task_events": (*_NO_EVENTS, True),
    "task_send_sent_event": (*_NO_EVENTS, True),
    **dict.fromkeys(
        ("worker_autoscaler", "worker_consumer", "worker_agent", "worker_timer"), (*_OWN_POOL, True)
    ),
    "worker_pool_restarts": ("pool_restart is not supported.", "Restart the worker.", True),
    **dict.fromkeys(("worker_log_format", "worker_task_log_format"), (*_OWN_LOG, False)),
    **dict.fromkeys(("worker_log_datefmt", "worker_task_log_datefmt"), (*_OWN_LOG, False)),
    "worker_redirect_stdouts_level": (
        "What a task prints goes to standard output, and not into the log.", "Use a logger.", False,
    ),
    **dict.fromkeys(
        ("broker_use_ssl", "redis_backend_use_ssl", "broker_transport", "broker_login_method",
         "broker_user", "broker_password", "broker_port", "broker_vhost"),
        (*_IN_URL, True),
    ),
    "worker_max_tasks_per_child": (
        "Each new process imports the project, which takes longer than Celery's fork.",
        "Keep the number high, or use worker_max_memory_per_child.", False,
    ),
    "worker_soft_shutdown_timeout": (
        "It is ignored. On SIGTERM the worker waits for its tasks, until a second signal.",
        "Give `tarry worker` a --grace.", False,
    ),
    "beat_enable_remote_control": (
        "There is no beat process to ping.", "Use `tarry schedules` and its alerts.", True,
    ),
}  # fmt: skip

_NOT_SENT = (
    "task_rejected", "task_unknown", "heartbeat_sent", "worker_before_create_process",
    "beat_embedded_init", "user_preload_options", "eventlet_pool_started", "eventlet_pool_apply",
    "eventlet_pool_preshutdown", "eventlet_pool_postshutdown",
)  # fmt: skip
_IN_EVERY_PROCESS = ("celeryd_init", "celeryd_after_setup", "worker_init")
_LIBRARIES = ("celery.", "sentry_sdk.", "opentelemetry.", "django_celery_")


def findings(celery: Any) -> list[Finding]:
    """The project's modules must have been imported."""
    checks = (_urls, _settings, _queues, _tasks, _signals, _extensions, _schedules)
    found = [finding for check in checks for finding in check(celery)]
    return sorted(found, key=lambda finding: not finding.unsupported)


def _names(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = f" and {len(listed) - _MOST_NAMES} more" if len(listed) > _MOST_NAMES else ""
    return ", ".join(listed[:_MOST_NAMES]) + more


def _urls(celery: Any) -> Iterator[Finding]:
    conf = celery.conf
    broker, backend = conf.broker_write_url, str(celery.backend_cls or conf.result_backend or "")
    if conf.broker_read_url != broker or not isinstance(broker or "", str):
        advice = "Set broker_url alone, to one store."
        yield Finding("broker_url", "There can be only one broker.", advice, True)
    for name, url in (("broker_url", str(broker)), ("result_backend", backend)):
        try:
            if url.startswith(SCHEME):
                check_address(url.removeprefix(SCHEME), "default")
        except TarryError as error:
            yield Finding(name, f"After {SCHEME}, {error}.", "Correct the URL.", True)
    try:
        CeleryOptions.of(conf.broker_transport_options)
    except TarryError as error:
        yield Finding("broker_transport_options", f"{error}.", "Correct it.", True)
    if backend.startswith(("rpc", "amqp")):
        problem = "It sends results through a broker's queues."
        yield Finding("result_backend", problem, f"Set it to the broker's {SCHEME} URL.", True)
    for name in ("broker_transport_options", "result_backend_transport_options"):
        if "global_keyprefix" in (conf.get(name) or {}):
            yield Finding(
                f'{name}["global_keyprefix"]',
                "It does not keep two projects on one store apart.",
                'Set broker_transport_options["tarry"]["namespace"].',
            )
    if (conf.broker_transport_options or {}).get("queue_order_strategy") in ("priority", "sorted"):
        advice = "Start the worker with --strict and --queues, the most urgent first."
        yield Finding("queue_order_strategy", "A worker's queues take turns.", advice)


def has_pool_of_processes(celery: Any) -> bool:
    pool = celery.conf.worker_pool
    return "prefork" in str(pool) or pool in ("solo", "processes")


def _settings(celery: Any) -> Iterator[Finding]:
    for name, details in _SETTINGS.items():
        if (value := celery.conf.get(name)) and value != DEFAULTS.get(name):
            yield Finding(name, *details)
    if not has_pool_of_processes(celery):
        yield Finding(
            "worker_pool",
            "Each Celery task has a process to itself. There are no threads or greenlets.",
            "worker_concurrency is ignored: give --processes, or port such tasks to async def.",
            True,
        )


def _queues(celery: Any) -> Iterator[Finding]:
    for name, queue in celery.amqp.queues.items():
        exchanges = [bound.exchange for bound in (queue, *queue.bindings) if bound.exchange]
        for kind in {exchange.type for exchange in exchanges} - {"direct", "topic", "fanout"}:
            problem = f"An exchange of type {kind} is not supported."
            yield Finding(f"queue {name}", problem, "Route to the queue by its name.", True)
        ignored = (queue.queue_arguments or {}).keys() - {"x-max-priority", "x-queue-type"}
        limits = ("message_ttl", "max_length", "max_length_bytes")
        if ignored := ignored | {limit for limit in limits if getattr(queue, limit)}:
            advice = "Use `expires` for a time to live. Failed tasks stay as failed jobs."
            yield Finding(f"queue {name}", f"{_names(ignored)} would be ignored.", advice, True)


def _tasks(celery: Any) -> Iterator[Finding]:
    from celery.app.task import Task

    tasks = [task for name, task in celery.tasks.items() if not name.startswith("celery.")]
    for attribute in ("Request", "Strategy"):
        if names := [t.name for t in tasks if getattr(t, attribute) != getattr(Task, attribute)]:
            advice = "Use Task.on_failure, which also sees time limits, or the task signals."
            yield Finding(_names(names), f"Their own {attribute} is not used.", advice, True)
    if names := [task.name for task in tasks if task.acks_late and not task.reject_on_worker_lost]:
        yield Finding(
            _names(names),
            "With acks_late, a task whose own process dies runs again, up to three times in all. "
            "Celery does that only with reject_on_worker_lost.",
            "Set task_reject_on_worker_lost to agree, or remove acks_late.",
        )
    if names := [task.name for task in tasks if task.rate_limit]:
        yield Finding(
            _names(names),
            "The workers share their rate_limit, multiplied by their number. One worker can use "
            "the share of another.",
            "For a limit that holds whatever their number, port the task and use rate=.",
        )
    if any(task.priority for task in tasks) and not _has_priority_order(celery):
        yield ALWAYS[0]


def _has_priority_order(celery: Any) -> bool:
    options = celery.conf.broker_transport_options or {}
    return "priority" in options.get("tarry", ()) or "priority_steps" in options


def _receivers(signal_name: str) -> list[str]:
    functions = _internals.receivers(getattr(signals, signal_name))
    names = (f"{f.__module__}.{getattr(f, '__qualname__', type(f).__name__)}" for f in functions)
    return [name for name in names if not name.startswith(_LIBRARIES)]


def _signals(celery: Any) -> Iterator[Finding]:
    unsent = [*_NOT_SENT, *([] if _beat.has_own_scheduler(celery) else ["beat_init"])]
    for name in unsent:
        if found := _receivers(name):
            advice = "For a health check, use `tarry worker --probe`." * (name == "heartbeat_sent")
            problem = f"It is never sent, so {_names(found)} would not run."
            yield Finding(f"signal {name}", problem, advice or "Move that code.", True)
    for name in _IN_EVERY_PROCESS:
        if found := _receivers(name):
            yield Finding(
                f"signal {name}",
                f"{_names(found)} would run in each process of a worker, and not only in the "
                "first. Its sender has only `app` and `hostname`.",
                "Move what must happen once, such as opening a port, to worker_ready.",
            )
    if found := _receivers("task_received"):
        problem = f"{_names(found)} would run in the task's process, just before the task."
        yield Finding("signal task_received", problem, "Do not rely on state of the main process.")


def _extensions(celery: Any) -> Iterator[Finding]:
    if steps := [getattr(s, "__name__", repr(s)) for some in celery.steps.values() for s in some]:
        advice = "Use the worker signals. For a health check, use `tarry worker --probe`."
        yield Finding(_names(steps), "Bootsteps do not run.", advice, True)
    if any(celery.user_options.values()):
        problem = "`tarry worker` does not take the project's own options."
        yield Finding("user_options", problem, "Use environment variables.", True)
    own = [n for n, f in Panel.data.items() if not f.__module__.startswith(_LIBRARIES)]
    if own:
        problem = "The `state` of a control command has only `app` and `hostname`."
        yield Finding(_names(own), problem, "Do not use `state.consumer`.")


def _schedules(celery: Any) -> Iterator[Finding]:
    if _beat.has_own_scheduler(celery):
        yield Finding(
            "beat_scheduler",
            "One of the workers runs this scheduler, and the dashboard does not list its entries.",
            "Stop `celery beat`, or each task would be sent twice.",
        )
        return
    if "django_celery_beat.models" in sys.modules:
        yield Finding(
            "django_celery_beat",
            "It is installed, but beat_scheduler does not name it, so its entries would not fire.",
            'Set beat_scheduler = "django_celery_beat.schedulers:DatabaseScheduler".',
            True,
        )
    timings = {name: _beat.timing(e.schedule) for name, e in _beat.entries(celery).items()}
    if names := [name for name, timing in timings.items() if timing and "every" in timing]:
        yield Finding(
            _names(names),
            "An interval counts from 1970, and not from the start of beat. So its first run can "
            "come sooner, and a daily one runs at midnight UTC.",
            "For another time of day, use crontab.",
        )
    if names := [name for name, timing in timings.items() if timing is None]:
        problem = "One of the workers fires these entries, but the dashboard does not list them."
        yield Finding(_names(names), problem, "A plain crontab or interval is listed.")
