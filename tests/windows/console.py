"""Pressing Ctrl-C or Ctrl-Break in the console of a process."""

import ctypes
import subprocess
import sys
from ctypes.wintypes import DWORD, HANDLE, LPVOID

CTRL_C, CTRL_BREAK = 0, 1

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def press(process, key):
    if key == CTRL_BREAK and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version"):
        for each in reversed(process.family()):  # children first, while all still exist
            if "conhost" not in each.cmdline()[0]:
                _deliver(each.pid, key)
    else:
        subprocess.run([sys.executable, __file__, str(process.pid), str(key)], check=True)


def _deliver(pid, key):
    """Wine 8 kills a process on Ctrl-Break. So start the thread that Windows would start in it."""
    _kernel32.OpenProcess.restype = _kernel32.CreateRemoteThread.restype = HANDLE
    process = HANDLE(_kernel32.OpenProcess(0x1FFFFF, False, pid))
    routine = ctypes.cast(ctypes.WinDLL("kernelbase").CtrlRoutine, LPVOID)
    thread = _kernel32.CreateRemoteThread(process, None, None, routine, LPVOID(key), 0, None)
    assert thread, ctypes.WinError(ctypes.get_last_error())
    _kernel32.CloseHandle(HANDLE(thread))
    _kernel32.CloseHandle(process)


if __name__ == "__main__":
    _kernel32.FreeConsole()
    assert _kernel32.AttachConsole(int(sys.argv[1]))
    ignore = ctypes.WINFUNCTYPE(DWORD, DWORD)(lambda _: 1)
    _kernel32.SetConsoleCtrlHandler(ignore, True)
    assert _kernel32.GenerateConsoleCtrlEvent(int(sys.argv[2]), 0)
