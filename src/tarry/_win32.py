"""The calls of the Windows API that Python's own library does not offer."""

import ctypes
import os
import sys

assert sys.platform == "win32"

import msvcrt
from ctypes import POINTER, byref, c_size_t, c_uint64
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID, UINT
from typing import Any

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)

_ERROR_LOCK_VIOLATION, _ERROR_BROKEN_PIPE, _ERROR_NO_DATA = 33, 109, 232
_LOCKFILE_FAIL_IMMEDIATELY, _LOCKFILE_EXCLUSIVE_LOCK = 0x1, 0x2
_PIPE_NOWAIT = 0x1
_PROCESS_TERMINATE, _PROCESS_SET_QUOTA = 0x1, 0x100
_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
_JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION, _JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x400, 0x2000


def _function(name: str, *arguments: Any, returns: Any = BOOL) -> Any:
    """A function of kernel32 that raises `OSError` where it would return zero."""

    def check(result: Any, *_: Any) -> Any:
        if not result:
            raise ctypes.WinError(ctypes.get_last_error())
        return result

    function = _kernel32[name]
    function.argtypes, function.restype, function.errcheck = arguments, returns, check
    return function


_AssignProcessToJobObject = _function("AssignProcessToJobObject", HANDLE, HANDLE)
_CloseHandle = _function("CloseHandle", HANDLE)
_CreateJobObject = _function("CreateJobObjectW", LPVOID, LPVOID, returns=HANDLE)
_CreatePipe = _function("CreatePipe", POINTER(HANDLE), POINTER(HANDLE), LPVOID, DWORD)
_LockFileEx = _function("LockFileEx", HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
_OpenProcess = _function("OpenProcess", DWORD, BOOL, DWORD, returns=HANDLE)
_ReadFile = _function("ReadFile", HANDLE, LPVOID, DWORD, POINTER(DWORD), LPVOID)
_SetInformationJobObject = _function("SetInformationJobObject", HANDLE, DWORD, LPVOID, DWORD)
_SetNamedPipeHandleState = _function("SetNamedPipeHandleState", HANDLE, LPVOID, LPVOID, LPVOID)
_TerminateJobObject = _function("TerminateJobObject", HANDLE, UINT)
_UnlockFileEx = _function("UnlockFileEx", HANDLE, DWORD, DWORD, DWORD, LPVOID)


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_size_t * 2), ("offset", DWORD * 2), ("event", HANDLE))


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("user_times", c_uint64 * 2),
        ("flags", DWORD),
        ("working_set", c_size_t * 2),
        ("active_processes", DWORD),
        ("affinity", c_size_t),
        ("priority_class", DWORD),
        ("scheduling_class", DWORD),
    )


class _ExtendedLimits(ctypes.Structure):
    _fields_ = (("basic", _BasicLimits), ("io", c_uint64 * 6), ("memory", c_size_t * 4))


class JobObject:
    """A group that holds a process and all its descendants. None can leave it.

    Windows kills them when the group's handle is closed, which also happens if this process dies.
    """

    def __init__(self, pid: int) -> None:
        self._handle = _CreateJobObject(None, None)
        limits = _ExtendedLimits()
        # Without the second flag, a process that crashes may wait for a click in an error dialog.
        limits.basic.flags = (
            _JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | _JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION
        )
        try:
            kind = _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION
            _SetInformationJobObject(self._handle, kind, byref(limits), ctypes.sizeof(limits))
            process = _OpenProcess(_PROCESS_TERMINATE | _PROCESS_SET_QUOTA, False, pid)
            try:
                _AssignProcessToJobObject(self._handle, process)
            finally:
                _CloseHandle(process)
        except BaseException:
            self.close()
            raise

    def terminate(self, status: int) -> None:
        _TerminateJobObject(self._handle, status)

    def close(self) -> None:
        _CloseHandle(self._handle)


def create_pipe(size: int) -> tuple[int, int]:
    """Like `os.pipe`, but with a buffer of `size` bytes. Writes do not wait until it is full."""
    reading, writing = HANDLE(), HANDLE()
    _CreatePipe(byref(reading), byref(writing), None, size)
    return open_handle(reading.value or 0), open_handle(writing.value or 0)


def open_handle(handle: int) -> int:
    """Return a descriptor that owns the handle."""
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def stop_waiting(fd: int) -> None:
    """Prepare a pipe for `read_ready`. Python 3.11 has no `os.set_blocking` on Windows."""
    _SetNamedPipeHandleState(msvcrt.get_osfhandle(fd), byref(DWORD(_PIPE_NOWAIT)), None, None)


def read_ready(fd: int, most: int) -> bytes:
    """Return the bytes that are in the pipe now."""
    buffer, count = ctypes.create_string_buffer(most), DWORD()
    try:
        _ReadFile(msvcrt.get_osfhandle(fd), buffer, most, byref(count), None)
    except OSError as error:
        if error.winerror not in (_ERROR_NO_DATA, _ERROR_BROKEN_PIPE):
            raise
    return buffer.raw[: count.value]


def lock_file(fd: int, wait: bool) -> None:
    """Lock a file's first byte. Without `wait`, raise `BlockingIOError` if it is locked."""
    flags = _LOCKFILE_EXCLUSIVE_LOCK | (0 if wait else _LOCKFILE_FAIL_IMMEDIATELY)
    try:
        _LockFileEx(msvcrt.get_osfhandle(fd), flags, 0, 1, 0, byref(_Overlapped()))
    except OSError as error:
        if error.winerror == _ERROR_LOCK_VIOLATION:
            raise BlockingIOError from None
        raise


def unlock_file(fd: int) -> None:
    _UnlockFileEx(msvcrt.get_osfhandle(fd), 0, 1, 0, byref(_Overlapped()))
