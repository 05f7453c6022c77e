import logging
import os
import time

import tarry
from tests.support.cluster import note, wait_at

app = tarry.App()
log = logging.getLogger("shop")


@app.task(name="stubborn")
def stubborn(gate: str) -> None:
    note("start", gate=gate)
    wait_at(gate)
    note("end", gate=gate)


@app.task(name="last_words", attempts=1, timeout=1, on_crash="fail")
def last_words(ending: str) -> None:
    log.info("about to %s", ending)
    if ending == "crash":
        os._exit(1)
    time.sleep(600 if ending == "hang" else 0)
