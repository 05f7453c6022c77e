"""Celery's worker signals, in a supervisor and in its children."""

import logging
import os
import sys
from typing import Any

from celery import signals
from celery.utils.log import get_logger
from celery.utils.nodenames import default_nodename, host_format

from tarry.contrib.celery import _internals


def node_name() -> str:
    name: str = host_format(default_nodename(os.environ.get("TARRY_CELERY_NODE")))
    return name


def close_django_connections() -> None:
    """For the supervisor's threads. Nothing else would replace a connection that has broken."""
    if db := sys.modules.get("django.db"):
        db.connections.close_all()


class WorkerSignals:
    """It is also the sender of the signals, in place of Celery's worker and its consumer."""

    pool_cls = "prefork"  # Celery's clean-up of Django's connections looks at this

    def __init__(self, celery: Any) -> None:
        self.app, self.hostname = celery, node_name()
        self.controller = self

    def before_tasks(self) -> None:
        """Children are not forked from the supervisor, so each of them repeats this."""
        celery = self.app
        celery.loader.init_worker()
        signals.celeryd_init.send(sender=self.hostname, instance=self, conf=celery.conf, options={})
        _internals.prepare_worker(celery, self.hostname)
        signals.worker_init.send(sender=self)
        signals.celeryd_after_setup.send(sender=self.hostname, instance=self, conf=celery.conf)

    def set_up_logging(self) -> None:
        root, conf = logging.getLogger(), self.app.conf
        given = {"loglevel": root.level, "logfile": None, "colorize": False}
        tracer = logging.getLogger("celery.app.trace")
        if tracer.level == logging.NOTSET:  # the worker already logs successes and retries
            tracer.setLevel(logging.WARNING)
        if signals.setup_logging.receivers:
            root.handlers = [h for h in root.handlers if not _is_workers(h)]
            signals.setup_logging.send(sender=None, format=conf.worker_log_format, **given)
            return
        signals.after_setup_logger.send(None, logger=root, format=conf.worker_log_format, **given)
        signals.after_setup_task_logger.send(
            None, logger=get_logger("celery.task"), format=conf.worker_task_log_format, **given
        )

    def child_started(self) -> None:
        self.set_up_logging()
        _internals.forbid_waiting_for_results()
        self.app.loader.init_worker_process()
        signals.worker_process_init.send(sender=self.hostname)

    def child_stopping(self) -> None:
        signals.worker_process_shutdown.send(sender=self.hostname, pid=os.getpid(), exitcode=0)

    def ready(self) -> None:
        signals.worker_ready.send(sender=self)

    def stopping(self) -> None:
        signals.worker_shutting_down.send(self.hostname, sig="SIGTERM", how="Warm", exitcode=0)

    def stopped(self) -> None:
        signals.worker_shutdown.send(sender=self)
        self.app.loader.shutdown_worker()


def _is_workers(handler: logging.Handler) -> bool:
    return type(handler.formatter).__module__.startswith("tarry.")
