import tarry
from tarry._worker.supervisor.claimer import Claimer
from tests.support.cluster import is_open, note, wait_at

app = tarry.App()


@app.task(name="busy")
def busy() -> None:
    note("start")
    wait_at("done")


def _step(self, step=Claimer.step):
    """Claiming hangs between two gates, as it would on a lock or a dead connection."""
    if is_open("stall"):
        wait_at("recover")
    return step(self)


Claimer.step = _step
