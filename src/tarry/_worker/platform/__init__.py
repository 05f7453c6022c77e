"""What depends on the operating system. `interface.py` describes it, and `system` provides it."""

import sys

from tarry._worker.platform.interface import System

if sys.platform == "win32":
    from tarry._worker.platform.windows import WindowsSystem as _System
else:
    from tarry._worker.platform.posix import PosixSystem as _System

system: System = _System()
