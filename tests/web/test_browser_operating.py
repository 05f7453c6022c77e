"""What an operator on call does in the dashboard, in headless Chromium."""

import contextlib
import contextvars
import logging
import re
import threading
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

import tarry
import tarry.web
from tarry._jobs.model import statistics
from tarry.testing import Clock, drain
from tarry.web import _search
from tests.support.jobs import reaches, totals
from tests.support.waiting import until
from tests.web.browsing import IN_A_BROWSER, follow, press
from tests.web.support import READ, WRITE, add_blocked_key, failing_task

pytestmark = IN_A_BROWSER

log = logging.getLogger("shop")


def says(page, text):
    expect(page.get_by_role("status")).to_contain_text(text)


def shows(page, selector, text):
    page.evaluate("refresh()")  # sooner than the page would
    expect(page.locator(selector)).to_contain_text(text)


def test_a_customers_job_of_last_tuesday_is_found_by_tag_and_time(app, page, root):
    tenant, clock = contextvars.ContextVar("tenant"), Clock(app)
    app.carry(tenant, str)
    charge = app.task(lambda day: None, name="charge", keep=timedelta(days=30))
    tenant.set("north")
    for day in (3, 4, 5):  # in Bangkok, each is on the next day
        clock.move_to(datetime(2090, 1, day, 20, 0, tzinfo=UTC))
        for customer in (9, 10):
            charge.using(tags=[f"customer:{customer}"], key=f"{customer}/{day}").enqueue(day)

    page.goto(f"{root}/jobs")
    page.get_by_label("Tag").fill(" customer:9 ")
    page.get_by_label("Enqueued since").fill("2090-01-05T00:00")
    page.get_by_label("Until").fill("2090-01-06T00:00")
    press(page, "Search")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_label("Enqueued since")).to_have_value("2090-01-05T00:00")
    follow(page, "charge")
    assert page.url.endswith(app.job(key="9/4").id)
    expect(page.locator("#carried")).to_contain_text('"north"')
    follow(page, "customer:9")
    expect(page.locator("tbody tr")).to_have_count(3)

    page.goto(f"{root}/jobs?q=10/5")
    follow(page, "Open it")
    assert page.url.endswith(app.job(key="10/5").id)


def test_a_jobs_log_is_shown_by_attempt_while_it_runs(app, page, root):
    may_finish = threading.Event()

    @app.task(name="import", backoff=0)
    def load() -> None:
        log.warning("reading <b>rows</b>")
        if tarry.current().attempt == 1:
            raise OSError("the file is locked")
        may_finish.wait(120)
        log.error("two rows were skipped")

    with app.worker(grace=0):
        page.goto(f"{root}/jobs/{(job := load.enqueue()).id}")
        until(lambda: len(job.logs()) == 2)
        shows(page, "#log", re.compile(r"Attempt 1.*reading <b>rows.*Attempt 2.*reading", re.S))
        expect(page.locator("#state")).to_have_text("running")
        may_finish.set()
        reaches(job, "succeeded")
        shows(page, "#log", "ERROR two rows were skipped")


def test_the_history_is_charted_for_each_period_queue_and_task(app, page, root):
    store, done = app._core.store, statistics.Summary(succeeded=7, failed=2)
    done.durations.note(3.0, 9)
    subjects = dict.fromkeys([statistics.ALL, ("queue", "mail"), ("task", "send")], done)
    app.task(lambda: None, name="send", queue="mail")
    for hours_later in (20 * 24, 3 * 24, 5, 0):
        statistics.report(store, subjects, store.now())
        Clock(app).advance(3600 * hours_later)

    follow(page, "Charts of mail")
    for period, jobs in (("1 h", 7), ("1 d", 14), ("7 d", 21), ("30 d", 28)):
        with page.expect_navigation():
            page.get_by_role("link", name=period, exact=True).click()
        expect(page.locator("figcaption strong").first).to_have_text(f"{jobs} jobs")
    follow(page, "Tasks")
    expect(page.locator("tbody tr")).to_have_accessible_name(re.compile("send mail 7 2"))
    follow(page, "send")
    expect(page.locator("figure", has_text="Duration")).to_contain_text(
        re.compile(r"p95 (2.\d|3) s")
    )


def test_a_batch_lists_its_members_and_refuses_an_early_callback(app, page, root):
    broken, seen = {7, 70, 170}, []

    @app.task(name="row", attempts=1)
    def row(n: int) -> None:
        if n in broken:
            raise ValueError(f"row {n}")

    report = app.task(lambda: seen.append(tarry.current().batch.status().succeeded), name="report")
    batch = app.batch(map(row.prepare, range(200)), then=report.prepare())
    drain(app)

    page.goto(f"{root}/jobs/{batch.jobs()[0].id}")
    follow(page, "Open the batch")
    follow(page, "report")
    press(page, "Replay")
    says(page, "runs when every member has succeeded. 197 of 200 have succeeded")
    page.goto(f"{root}/jobs?state=cancelled")
    press(page, "Replay all")
    says(page, "Replayed 0 jobs, and skipped 1: job")

    page.goto(f"{root}/jobs?q={batch.id}")
    follow(page, "Failed 3")
    expect(page.locator("tbody tr")).to_have_count(3)
    broken.clear()
    press(page, "Replay all")
    says(page, "Replayed 3 jobs.")
    drain(app)
    assert seen == [200]


def test_the_links_of_a_chain_survive_its_success(app, page, root):
    first, second, other = (app.task(lambda: None, name=n) for n in ("render", "sign", "archive"))
    head, _ = app.chain(first.prepare(), second.prepare())
    other.using(after=head).enqueue()
    drain(app)
    page.goto(f"{root}/jobs/{head.id}")
    expect(page.locator(".flow")).to_contain_text(re.compile(r"sign succeeded\s*archive succeeded"))
    follow(page, "archive")
    follow(page, "render")
    assert page.url.endswith(head.id)


def test_a_waiting_job_leads_to_its_limit_and_that_to_a_lock_and_its_holder(app, page, root):
    done = threading.Event()

    def locked() -> None:
        with app.lock("ledger", wait=120):
            done.wait(120)

    keeper, sync = app.task(locked, name="keeper"), app.task(locked, name="sync", concurrency=1)
    with app.worker(grace=0), contextlib.ExitStack() as stack:
        stack.callback(done.set)
        holder = keeper.enqueue()
        until(lambda: app._core.store.scan("lock/", 1))
        running, waiting = sync.enqueue(), sync.enqueue()
        until(running.blockers)

        page.goto(f"{root}/jobs/{waiting.id}")
        follow(page, "Limit sync:concurrency")
        expect(page.locator("#keys tbody tr")).to_contain_text(waiting.id[-8:])
        follow(page, running.id[-8:])
        expect(page.locator("#blockers")).to_contain_text(f"keeper {holder.id[-8:]}")
        follow(page, "Lock ledger")
        ids = re.compile(f"{holder.id[-8:]}.*{running.id[-8:]}", re.S)
        expect(page.locator("tr:target")).to_contain_text(ids)


def test_the_limits_page_changes_a_limit_and_frees_a_blocked_key(app, page):
    blocker = add_blocked_key(app, "partner")
    follow(page, "Limits")
    expect(page.locator("#backlogs tbody")).to_contain_text("partner too")
    page.get_by_label("New count of partner").fill("3")
    press(page, "Set partner")
    expect(page.locator("#limits tbody")).to_contain_text("3 at once changed from 9")
    press(page, "Reset partner")
    expect(page.locator("#limits tbody")).to_contain_text("9 at once")

    expect(page.locator("#blocked tbody")).to_contain_text(f"{blocker.id[-8:]} failed")
    press(page, "Skip partner")
    expect(page.locator("#blocked")).to_contain_text("No ordered key is blocked")
    assert totals(app) == {"ready": 2, "failed": 1}


def test_a_password_sent_by_name_is_hidden_without_the_apps_code(app, page, root, url, namespace):
    job = app.send("sign_up", {"user": "ada", "password": "synthetic-secret"})
    page.goto(f"{root}/jobs/{job.id}")
    expect(page.locator(".arguments .pill")).to_have_text(["hidden"] * 2)

    with contextlib.closing(tarry.App(url, namespace=namespace)) as owner:

        @owner.task(name="sign_up", hide_args=["password"])
        def sign_up(user: str, password: str) -> None:
            log.warning("checking %s", password)

        drain(owner)
    shows(page, ".arguments", '"ada"')
    expect(page.locator("#log")).to_contain_text("hidden")
    assert "synthetic-secret" not in page.content()


def test_a_search_matches_ids_only_as_ids_and_cancel_all_says_how_many(app, page, root):
    remind = app.task(lambda order: None, name="remind").using(delay=600)
    wanted = remind.enqueue(470)
    others = app.enqueue_many([remind.prepare(1)] * 4096)
    assert any(job.id.endswith("470") for job in others)

    page.goto(f"{root}/jobs?state=scheduled&q=470")
    expect(page.locator(".match")).to_have_text(["Matches argument order=470"])
    press(page, "Cancel all")
    says(page, "Cancelled 1 job.")
    assert page.questions == ["Cancel 1 scheduled job?"]
    assert [status.id for status in app.jobs(state="cancelled")] == [wanted.id]


def test_a_search_goes_on_by_itself_and_shows_how_far_it_is(app, page, root, monkeypatch):
    monkeypatch.setattr(_search, "PAGE_SIZE", 10)
    monkeypatch.setattr(_search, "MAX_READ", 10)
    mail = app.task(lambda to: None, name="mail")
    app.enqueue_many(mail.prepare("needle" if n in (0, 30) else "hay") for n in range(60))
    held = []
    page.route("**/*before=*", lambda route: route.continue_() if held else held.append(route))

    page.goto(f"{root}/jobs?q=needle")
    expect(page.locator("#searching")).to_contain_text("Searching: 10 of 60 jobs read")
    until(lambda: page.wait_for_timeout(5) or held)[0].continue_()
    expect(page.locator("tbody tr")).to_have_count(2)
    expect(page.locator("#searching")).to_have_count(0)
    expect(page.get_by_role("link", name="Older")).to_be_hidden()


def test_one_variant_of_a_cause_is_replayed_and_no_other(app, page, root):
    fails = failing_task(app)
    for code, count in ((401, 2), (429, 3), (503, 4)):
        app.enqueue_many(
            fails.prepare(f"HTTP {code} for {who}@example.com") for who in "abcd"[:count]
        )
    drain(app)

    page.goto(f"{root}/failures")
    expect(page.locator("tr.cause")).to_contain_text("in fails at support.py")
    expect(page.locator("tr.variant .n")).to_have_text(["4", "3", "2"])
    page.locator("tr.variant", has_text="HTTP 429").get_by_role("button").click()
    says(page, "Replayed 3 jobs.")
    assert page.questions[0].startswith("Replay 3 jobs of fails with a message like “HTTP 429")
    assert totals(app) == {"ready": 3, "failed": 6}


def test_the_wait_chart_agrees_with_the_queue_and_shows_a_gap_as_a_gap(app, page):
    app.enqueue_many([app.task(lambda: None, name="mail").prepare()] * 40)
    app.queue("default").pause()
    Clock(app).advance(2400)
    chart = page.locator("figure", has_text="Longest queue wait")
    shows(page, "tbody", "40 min")
    expect(chart.locator("strong")).to_contain_text("40 min")
    expect(page.locator("figure", has_text="Succeeded").locator("strong")).to_have_text("no data")
    expect(chart.locator("svg")).to_have_class("with-gaps")
    chart.locator("svg").hover()
    expect(chart.locator(".readout")).to_contain_text("no data")

    with app.worker(threads=8):
        until(lambda: app.history(60).total.queue_wait >= 2400)
        shows(page, ".tiles", "1 with 8 slots")
    expect(page.locator("figure", has_text="Succeeded").locator("strong")).to_have_text("0 jobs")


def test_a_cancelled_job_that_runs_on_says_so_and_can_be_killed(app, page, root, cluster):
    cluster.worker("tests.operating.tasks:app")
    for ending in ("finishes", "is killed"):
        job = app.send("stubborn", {"gate": ending})
        cluster.sees("start", gate=ending)
        page.goto(f"{root}/jobs/{job.id}")
        press(page, "Cancel")
        says(page, "Asked it to stop. It is still running.")
        expect(page.locator("#stopping")).to_contain_text("but it still runs")
        cluster.open(ending) if ending == "finishes" else press(page, "Kill")
        assert reaches(job, "cancelled").finished_anyway is (ending == "finishes")
        shows(page, ".note:visible", "finished anyway" if ending == "finishes" else "Cancelled: on")
    assert [entry["gate"] for entry in cluster.journal("end")] == ["finishes"]


def test_an_overdue_tick_is_neither_lost_by_a_pause_nor_run_twice(app, page, root):
    audit = app.task(lambda: None, name="audit")
    Clock(app).move_to(datetime(2090, 1, 1, 0, 30, tzinfo=UTC))
    for name in ("paused", "triggered"):
        app.schedules.add(name, audit, cron="0 * * * *", overlap=True)
    Clock(app).advance(2400)

    page.goto(f"{root}/schedules/paused")
    press(page, "Pause paused")
    press(page, "Resume paused")
    expect(page.locator("tbody")).to_contain_text("missed")
    page.goto(f"{root}/schedules/triggered")
    press(page, "Run now triggered")
    expect(page.locator("tbody")).to_contain_text(re.compile(r"10 min.* late"))
    expect(page.locator("#state")).to_have_text("active")
    drain(app, cron=True)
    assert len(list(app.jobs(task="audit"))) == 1
    follow(page, "Alerts")
    expect(page.locator("tbody tr")).to_contain_text(["overdue when it was paused"])
    expect(page.locator("tbody tr")).to_have_count(1)


def test_the_overview_names_retrying_jobs_and_a_paused_schedule(app, page):
    flaky = app.task(lambda: 1 / 0, name="flaky", backoff=3600)
    app.enqueue_many([flaky.prepare()] * 30)
    drain(app)
    app.schedules.add("audit", flaky, every=86400 * 365)
    app.schedules.pause("audit")
    with app.worker(queues="idle"):
        shows(page, ".attention", "30 jobs of flaky have failed and wait to retry")
        press(page, "Resume audit")
        expect(page.locator(".attention")).not_to_contain_text("paused")
        follow(page, "See why")
        press(page, "Retry now ZeroDivisionError of flaky")
        says(page, "Made 30 jobs ready.")


@pytest.mark.parametrize("name", ["..", "a/../b"])
def test_a_double_click_pauses_a_queue_whatever_its_name(app, page, root, name):
    app.send("task", queue=name)
    page.goto(f"{root}/queues")
    page.get_by_role("button", name=f"Pause {name}").hover()
    page.mouse.down(), page.mouse.up()
    expect(page.get_by_role("button", name=f"Resume {name}")).to_be_visible()
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    page.mouse.down(click_count=2), page.mouse.up(click_count=2)
    page.evaluate("refresh()")
    assert (app.queue(name).is_paused(), sent) == (True, [])


def test_a_link_signs_in_with_its_token_over_another(page, root):
    page.goto(f"{root}/queues#token={READ}", wait_until="commit")
    expect(page.get_by_text("read-only")).to_be_visible()
    page.wait_for_load_state()
    page.goto(f"{root}/queues#token={WRITE}", wait_until="commit")
    expect(page.get_by_text("read-only")).to_be_hidden()


def test_errors_say_one_thing_in_plain_words(app, page, root):
    app.send("task")
    page.goto(f"{root}/queues")
    page.route("**/pause", lambda route: route.abort())
    press(page, "Pause default")
    expect(page.get_by_role("status")).to_have_text(
        "No answer came, so this may or may not have been done."
    )
    page.goto(f"{root}/?minutes=7")
    expect(page.locator(".empty")).to_contain_text("Minutes must be one of 5, 15, 60")
