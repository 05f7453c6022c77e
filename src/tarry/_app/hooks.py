"""The app's hooks for every job and every worker child."""

from collections.abc import Callable
from typing import Any, TypeVar

from tarry._app.base import AppBase
from tarry._core import callables
from tarry._errors import ConfigError
from tarry._jobs.api.call import Call
from tarry._jobs.features.callbacks import Callbacks
from tarry._jobs.state.status import JobStatus

CallHook = TypeVar("CallHook", bound=Callable[[Call[Any]], object])
StatusHook = TypeVar("StatusHook", bound=Callable[[JobStatus], Any])
StopHook = TypeVar("StopHook", bound=Callable[[], Any])


class HookMethods(AppBase):
    def on_enqueue(self, hook: CallHook, /) -> CallHook:
        """Call `hook` with each `Call` that this process enqueues, before it is stored.

        If the hook raises, the enqueue raises that error and stores nothing. It is not called for
        the ticks of a schedule, for failure callbacks or for replays.

        Args:
            hook: A sync function. It is also called by `aenqueue`, so it must not block.

        Raises:
            ConfigError: `hook` is not a sync function.

        Example:
            @app.on_enqueue
            def count(call: tarry.Call) -> None:
                enqueued[call.task] += 1
        """
        if callables.is_async(_function(hook, "on_enqueue")):
            raise ConfigError("on_enqueue() takes a sync function, because enqueue() cannot await")
        self._engine.enqueue_listeners.append(hook)
        return hook

    def on_failure(self, hook: StatusHook, /) -> StatusHook:
        """Call `hook` with the `JobStatus` of any job that has failed for the last time.

        The hook runs as a job of its own, with five attempts, so a crash does not lose it.

        Args:
            hook: A sync or async function.

        Raises:
            ConfigError: `hook` is not a function.

        Example:
            @app.on_failure
            def report(status: tarry.JobStatus) -> None:
                open_ticket(status.task, status.errors[-1].message)
        """
        (callbacks,) = (f for f in self._engine.features if isinstance(f, Callbacks))
        callbacks.add_for_any_failure(hook, callables.default_name(_function(hook, "on_failure")))
        return hook

    def on_stop(self, hook: StopHook, /) -> StopHook:
        """Call `hook` once in each worker child, after its last job, to close what it opened.

        The hooks get five seconds. They do not run in a child that crashes or has to be killed.
        An error in one is logged.

        Args:
            hook: A sync or async function without parameters.

        Raises:
            ConfigError: `hook` is not a function.
        """
        self._engine.on_stop.append(_function(hook, "on_stop"))
        return hook


def _function(hook: Callable[..., Any], decorator: str) -> Callable[..., Any]:
    if not callable(hook):
        raise ConfigError(f"{decorator}() takes a function, got {hook!r}")
    return hook
