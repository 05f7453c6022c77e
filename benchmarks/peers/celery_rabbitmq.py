"""The Celery peer on its default classic queue, with every publish confirmed."""

from benchmarks.peers.celery import WORKERS, app, enqueue

__all__ = ["WORKERS", "enqueue"]

app.conf.broker_transport_options = {"confirm_publish": True}
