"""What each group of the app's methods can rely on."""

from tarry._core.core import Core
from tarry._jobs.state.engine import Engine


class AppBase:
    _core: Core
    _engine: Engine
