import sys

import pytest

import tarry
from tarry.testing import drain

pytestmark = pytest.mark.logic


def waits(job, clock):
    return round((job.status().run_at - clock.now()).total_seconds())


@pytest.mark.integration
def test_a_job_retries_then_rests_as_a_dead_letter_until_replayed(app):
    fixed = False

    @app.task(attempts=3, backoff=0)
    def mail() -> str:
        if not fixed:
            raise OSError(f"attempt {tarry.current().attempt}")
        return "sent"

    job = mail.enqueue()
    drain(app)

    (status,) = app.jobs(state="failed")
    assert [(e.attempt, e.type, e.message) for e in status.errors] == [
        (n, "OSError", f"attempt {n}") for n in (1, 2, 3)
    ]
    assert "raise OSError" in status.errors[0].traceback
    with pytest.raises(tarry.JobFailed, match="OSError: attempt 3"):
        job.result()
    fixed = True
    job.replay()
    drain(app)
    assert (job.result(), job.status().attempt) == ("sent", 1)


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [
        (30, [30, 30, 30]),
        ([10, 20], [10, 20, 20]),
        (lambda attempt: 100 * attempt, [100, 200, 300]),
    ],
)
def test_backoff_is_a_number_a_list_or_a_function(local, clock, backoff, expected):
    job = local.task(lambda: 1 / 0, name="bad", backoff=backoff).enqueue()
    for wait in expected:
        assert len(drain(local)) == 1
        assert wait - 2 <= waits(job, clock) <= wait
        clock.advance(wait)


def test_by_default_15_attempts_double_from_2_seconds_to_an_hour(local, clock):
    job = local.task(lambda: 1 / 0, name="bad").enqueue()
    for attempt in range(1, 15):
        drain(local)
        status, ceiling = job.status(), min(2**attempt, 3600)
        assert 0.74 * ceiling <= (status.run_at - status.errors[-1].at).total_seconds() <= ceiling
        clock.advance(ceiling)
    assert [(s.state, s.attempt) for s in drain(local)] == [("failed", 15)]


def test_retry_uses_an_attempt_snooze_does_not_and_abort_ends_it(local, clock):
    script = [tarry.Retry(delay=30), tarry.Snooze(delay=60), tarry.Abort("no such ward")]

    @local.task(retry_on=OSError)
    def steer() -> None:
        raise script.pop(0)

    job = steer.enqueue()
    seen = []
    for _ in range(3):
        seen += [(s.state, s.attempt, [e.type for e in s.errors]) for s in drain(local)]
        clock.advance(60)
    assert seen == [
        ("scheduled", 1, ["Retry"]),
        ("scheduled", 1, ["Retry"]),
        ("failed", 2, ["Retry", "Abort"]),
    ]
    assert job.status().errors[-1].message == "no such ward"


@pytest.mark.parametrize("retry_on", [OSError, (KeyError, OSError), lambda e: "again" in str(e)])
def test_only_errors_in_retry_on_are_retried(local, retry_on):
    errors = [ConnectionError("again"), ValueError("no")]

    @local.task(retry_on=retry_on, backoff=0)
    def picky() -> None:
        raise errors.pop(0)

    picky.enqueue()
    assert [(s.state, s.attempt) for s in drain(local)] == [("ready", 1), ("failed", 2)]


def test_a_retry_never_starts_after_the_job_has_expired(local, clock):
    job = local.task(lambda: 1 / 0, name="bad", backoff=3600, expires=60).enqueue()
    drain(local)
    clock.advance(61)
    assert drain(local) == []
    assert (job.status().state, job.status().attempt) == ("cancelled", 1)
    job.replay()
    assert len(drain(local)) == 1


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.integration
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ValueError("a\0b \udcff \x1b[2J"), r"a\x00b \udcff \x1b[2J"),
        (Unprintable(), "(its message could not be read)"),
        (SystemExit(2), "2"),
    ],
    ids=["nul", "unprintable", "exit"],
)
def test_any_error_ends_in_a_recorded_state(app, error, message):
    @app.task(attempts=1)
    def bad() -> None:
        raise error

    bad.enqueue()
    (status,) = drain(app)
    assert (status.state, status.errors[0].message) == ("failed", message)


def test_error_text_is_cut_at_64_kib_and_history_is_bounded(local):
    local.task(lambda: sys.exit("é" * 10**6 + "end"), name="long", attempts=1).enqueue()
    (error,) = drain(local)[0].errors
    assert max(len(error.message.encode()), len(error.traceback.encode())) <= 65536
    assert error.message.endswith("end")

    local.task(lambda: 1 / 0, name="often", attempts=110, backoff=0).enqueue()
    assert [error.attempt for error in drain(local)[-1].errors] == list(range(11, 111))


@pytest.mark.parametrize("value", ["text", [1] * 600_000], ids=["type", "size"])
def test_a_result_that_does_not_fit_is_left_out_and_the_job_is_not_retried(local, value):
    @local.task
    def wrong() -> list[int] | float:
        return value

    job = wrong.enqueue()
    (status,) = drain(local, retry_now=True)
    assert (status.state, status.errors) == ("succeeded", [])
    with pytest.raises(tarry.ResultNotStored, match="the result"):
        job.result(0)


def test_old_jobs_fit_a_new_default_and_a_mismatch_is_replayable(local):
    fits = local.send("report", {"ward": 1})
    misfit = local.send("report", {"ward": "synthetic-secret"})

    def report(ward: int, copies: int = 2) -> int:
        return ward * copies

    local.task(report, name="report")
    drain(local, retry_now=True)

    (error,) = misfit.status().errors
    assert fits.result() == 2
    assert "'ward'" in error.message
    assert "synthetic-secret" not in error.message + error.traceback
    del local._engine.tasks["report"]  # the next deploy
    local.task(lambda ward: "fixed", name="report")
    misfit.replay()
    drain(local)
    assert misfit.result() == "fixed"


@pytest.mark.integration
@pytest.mark.parametrize("is_async", [False, True])
def test_on_failure_hears_once_after_the_last_attempt(app, is_async):
    heard = []

    async def ahear(status):
        heard.append(status)

    callback = ahear if is_async else heard.append
    job = app.task(lambda: 1 / 0, name="bad", attempts=2, backoff=0, on_failure=callback).enqueue()
    drain(app)
    assert [(s.id, s.state, len(s.errors)) for s in heard] == [(job.id, "failed", 2)]


@pytest.mark.integration
def test_cancel_ends_a_job_once_and_replay_needs_an_ended_one(app):
    job = app.task(lambda: 1, name="one").using(delay=3600).enqueue()
    with pytest.raises(tarry.InvalidState, match="scheduled"):
        job.replay()
    assert (job.cancel(), job.cancel()) == (True, False)
    job.replay()
    drain(app)
    assert (job.result(), job.cancel()) == (1, False)


def test_finished_jobs_go_after_a_day_and_failed_ones_after_30(local, clock):
    local.task(lambda: 1, name="good").enqueue()
    local.task(lambda: 1, name="kept", keep=7 * 86400).enqueue()
    local.task(lambda: 1 / 0, name="bad", attempts=1, keep=0).enqueue()
    local.send("good", delay=60).cancel()
    drain(local)
    left = []
    for days in (0.9, 0.2, 6, 23):
        clock.advance(days * 86400)
        drain(local)
        left.append(sorted(status.task for status in local.jobs()))
    assert left == [["bad", "good", "good", "kept"], ["bad", "kept"], ["bad"], []]


@pytest.mark.integration
@pytest.mark.one_partition
def test_finished_jobs_are_also_pruned_by_count(url, namespace):
    app = tarry.App(url, namespace=namespace, max_finished=3)
    plain, unique = (app.task(lambda n: n, name=f"{u}", unique=u) for u in (False, True))
    jobs = [(plain, unique)[n % 2].enqueue(n) for n in range(8)]
    drain(app)
    drain(app)
    assert [status.id for status in app.jobs()] == [job.id for job in jobs[:4:-1]]
    app.close()


def test_current_outside_a_job_says_so():
    with pytest.raises(tarry.InvalidState, match="outside a job"):
        tarry.current()


@pytest.mark.parametrize(
    ("signal", "message"),
    [
        (tarry.Retry(), "ConnectionError: partner is down"),
        (tarry.Retry("later"), "later: ConnectionError: partner is down"),
        (tarry.Abort(), "ConnectionError: partner is down"),
        (tarry.Retry("partner is down, so wait"), "partner is down, so wait"),
    ],
)
def test_a_signal_shows_the_error_that_caused_it(local, signal, message):
    @local.task(attempts=1)
    def call() -> None:
        raise signal from ConnectionError("partner is down")

    job = call.enqueue()
    drain(local)
    assert job.status().errors[-1].message == message


class LooksUpAnything(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class HidesEverything(Exception):
    def __getattribute__(self, name):
        raise SystemExit


class HasNoText(Exception):
    def __str__(self):
        raise SystemExit


class ForgetsItsDelay(tarry.Snooze):
    def __init__(self):
        pass


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("odd", [LooksUpAnything, HidesEverything, HasNoText, ForgetsItsDelay])
def test_an_odd_exception_fails_its_job_and_frees_the_slot(local, odd, is_async):
    def raises():
        raise odd

    async def araises():
        raise odd

    job = local.task(araises if is_async else raises, name="odd", attempts=1).enqueue()
    following = local.task(lambda: 1, name="fine").enqueue()
    with local.worker(threads=1):
        assert following.result(30) == 1
    assert job.status().state == "failed"
    assert odd is not LooksUpAnything or job.status().errors[-1].type == "LooksUpAnything"
