"""Keeping a job's secret arguments out of what is reported about its exception."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import TracebackException, walk_tb
from types import FrameType, FunctionType, TracebackType

from tarry._codec import MissingReference
from tarry._errors import DecryptionFailed, InvalidArgument, TooLarge
from tarry._jobs.api.run import Run

_DECODE_ERROR_MARK = "_tarry_decode_error"
# These read and write an exception's own slots, whatever its class does with attributes.
DECODE_ERRORS = (InvalidArgument, TooLarge, DecryptionFailed, MissingReference)
_TRACEBACK = vars(BaseException)["__traceback__"]
_LINKS = [vars(BaseException)[name] for name in ("__cause__", "__context__")]


def mark_decode_error(error: Exception) -> None:
    """The stored call can't be decoded, which no retry changes. Middleware still sees why."""
    setattr(error, _DECODE_ERROR_MARK, True)


def is_decode_error(error: BaseException) -> bool:
    return _DECODE_ERROR_MARK in vars(error)  # hasattr would call the exception's own __getattr__


def has_secrets(run: Run) -> bool:
    """Whether any of the job's arguments is hidden or encrypted."""
    return bool(run._metadata.hidden or run._task.policy.hidden or run._engine.core.cipher.active)


def reportable_error(run: Run) -> BaseException | None:
    """Return the attempt's exception, if it is safe to pass to other libraries."""
    error = run._error
    # The errors of validation libraries quote the arguments.
    if error is None or any(map(is_decode_error, _chain(error))):
        return None
    try:
        TracebackException.from_exception(error, lookup_lines=False)
    except Exception:  # its class breaks attribute access, so it would break a log handler too
        return None
    return error


@contextmanager
def without_locals(error: BaseException) -> Iterator[None]:
    """Give the exception, and those linked to it, tracebacks whose frames have no variables.

    Some log handlers report the variables of each frame. `traceback.clear_frames` is no cure:
    it skips running frames, and it closes suspended generators.
    """
    originals = [(each, _TRACEBACK.__get__(each)) for each in _chain(error)]
    try:
        for each, original in originals:
            copy = None
            for frame, line in reversed(list(walk_tb(original))):
                copy = TracebackType(copy, _empty_frame(frame, line or 1), -1, line or 1)
            _TRACEBACK.__set__(each, copy)
        yield
    finally:
        for each, original in originals:
            _TRACEBACK.__set__(each, original)


def _chain(error: BaseException) -> list[BaseException]:
    found: dict[int, BaseException] = {}
    waiting = [error]
    while waiting:
        each = waiting.pop()
        if each is not None and id(each) not in found:
            found[id(each)] = each
            waiting += [link.__get__(each) for link in _LINKS]
            waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return list(found.values())


def _template() -> Iterator[None]:
    yield


def _empty_frame(original: FrameType, line: int) -> FrameType:
    code = _template.__code__.replace(
        co_filename=original.f_code.co_filename,
        co_name=original.f_code.co_name,
        co_firstlineno=line,
    )
    module = {"__name__": original.f_globals.get("__name__")}
    frame: FrameType = FunctionType(code, module)().gi_frame
    return frame
