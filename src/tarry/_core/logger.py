"""tarry's loggers, which `logging.config` cannot disable by accident.

By default, `dictConfig` and `fileConfig` disable every logger that exists and that they do not
name. tarry is nearly always imported before they run, and they can run again at any time.
"""

import logging
import sys


def _is_disabled(logger: logging.Logger) -> bool:
    return bool(vars(logger)["disabled"])


def _set_disabled(logger: logging.Logger, disabled: bool) -> None:
    # Any other caller names this logger, and so means it.
    if not disabled or sys._getframe(1).f_globals.get("__name__") != "logging.config":
        vars(logger)["disabled"] = disabled


def _keep_enabled(name: str) -> None:
    logger = logging.getLogger(name)
    base = type(logger)  # the program may have its own logger class
    members = {"disabled": property(_is_disabled, _set_disabled), "__slots__": ()}
    logger.__class__ = type(base.__name__, (base,), members)


for _name in ("tarry", "tarry.audit", "tarry.librdkafka"):
    _keep_enabled(_name)

log = logging.getLogger("tarry")
