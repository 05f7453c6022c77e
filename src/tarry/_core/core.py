"""One app's connection to its store, and the services that every feature shares."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tarry._codec import Codec
from tarry._core import checks
from tarry._core.carried import Carried
from tarry._core.cipher import Cipher
from tarry._core.offload import Offload
from tarry._forking import reset_after_fork, reset_if_patched
from tarry._stores import check_address, open_store
from tarry._stores.contract import Store

log = logging.getLogger("tarry")


class Core:
    def __init__(
        self,
        url: str | None,
        namespace: str | None,
        timeout: checks.Duration,
        migrate: bool,
        encryption_keys: Sequence[str | bytes],
    ) -> None:
        given = (url or os.environ.get("TARRY_URL", "")).strip()
        self._defaulted = not given
        self.url = given or "sqlite:///tarry.db"
        if self.url.lower().startswith("sqlite"):
            self.url = with_absolute_path(self.url)
        self.namespace = namespace or os.environ.get("TARRY_NAMESPACE") or "default"
        check_address(self.url, self.namespace)
        self.timeout = checks.seconds(timeout, "timeout", zero=False)
        self.migrate = migrate
        self.codec = Codec()
        self.carried = Carried(self.codec)
        self.cipher = Cipher(encryption_keys)
        self.offload = Offload()
        self.current_job: Callable[[], str | None] = lambda: None  # the id of the calling job
        self.opened: Store | None = None
        self.test_store: Store | None = None  # a test's store, used instead of every other store
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._opening = threading.Lock()

    @property
    def store(self) -> Store:
        reset_if_patched()
        if self.opened is None:
            with self._opening:
                if self.opened is None:
                    self.opened = self.open(self.url)
                    if self._defaulted:
                        log.info("No store URL was given, so using %s", self.opened.description)
        return self.opened

    @contextmanager
    def replaced(self, store: Store) -> Iterator[None]:
        """Use another store for a while, as a test does."""
        before = self.opened, self.test_store
        self.opened = self.test_store = store
        try:
            yield
        finally:
            self.opened, self.test_store = before
            store.close()

    def open(self, url: str) -> Store:
        return open_store(url, namespace=self.namespace, timeout=self.timeout, migrate=self.migrate)


def with_absolute_path(url: str) -> str:
    """Fix a relative path now, so that a later chdir cannot split the app over two files."""
    scheme, slashes, path = url.partition(":///")
    if not slashes or not path or path.startswith(("/", "~", ":memory:", "?")):
        return url
    return f"{scheme}:///{os.path.join(os.getcwd(), path)}"
