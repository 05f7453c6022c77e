"""The dashboard in headless Chromium, mounted under a path, with a real worker behind it."""

import threading
from datetime import UTC, datetime
from urllib.parse import quote

from playwright.sync_api import expect
from starlette.responses import HTMLResponse

import tarry
import tarry.web
from tarry.testing import drain
from tarry.web import _job_actions
from tests.support.jobs import reaches, totals
from tests.web.browsing import IN_A_BROWSER, follow, press, serving
from tests.web.support import MARKUP, PAGES, WRITE, failing_task, with_sample_data
from tests.workflows.test_operators import declare_order

pytestmark = IN_A_BROWSER


def test_a_failed_job_is_found_read_replayed_and_seen_to_succeed(app, page):
    repaired, may_finish = threading.Event(), threading.Event()

    @app.task(name="settle", attempts=1)
    def settle(invoice: int) -> str:
        if not repaired.is_set():
            raise TimeoutError(f"the bank did not answer for invoice {invoice}")
        may_finish.wait(120)
        return "paid"

    with app.worker(grace=0):
        reaches(settle.enqueue(4411), "failed")
        follow(page, "See why")  # which the overview comes to show by itself
        follow(page, "the bank did not answer")
        expect(page.locator("details pre")).to_contain_text("raise TimeoutError(")

        repaired.set()
        press(page, "Replay")
        expect(page.locator("#state")).to_have_text("running")
        may_finish.set()
        expect(page.locator("#state")).to_have_text("succeeded")
        expect(page.locator("#result")).to_contain_text('"paid"')
        expect(page.locator("details pre")).to_be_visible()  # an update folds nothing up


def test_a_schedule_is_paused_triggered_and_resumed(app, page, root):
    @app.cron("0 0 1 1 *", name="new year/audit")
    def audit() -> None: ...

    with app.worker():
        follow(page, "Schedules")
        press(page, "Pause new year/audit")
        expect(page.locator("tbody")).to_contain_text("paused")
        assert app.schedules.get("new year/audit").paused

        follow(page, "new year/audit")
        press(page, "Run now new year/audit")
        expect(page.locator("tbody tr")).to_contain_text("succeeded")
        press(page, "Resume new year/audit")
        expect(page.locator("#state")).to_have_text("active")
    assert [tick.triggered for tick in app.schedules.history("new year/audit")] == [True]


def test_one_cause_is_replayed_in_full_and_no_other(app, page, root, monkeypatch):
    monkeypatch.setattr(_job_actions, "MAX_CHANGED", 2)
    fails = failing_task(app)
    app.enqueue_many(fails.prepare(f"no invoice {n}") for n in range(5))
    fails.enqueue("another cause")
    drain(app)

    page.goto(f"{root}/failures")
    page.locator("tr.variant", has_text="no invoice").get_by_role("button").click()
    expect(page.get_by_role("status")).to_have_text("Replayed 5 jobs.")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert totals(app) == {"ready": 5, "failed": 1}


def test_a_button_works_by_keyboard_and_keeps_the_focus_as_it_changes(app, page, root):
    app.send("task", queue="mail")
    page.goto(f"{root}/queues")
    page.get_by_role("button", name="Pause mail").focus()
    for paused, label in ((True, "Resume mail"), (False, "Pause mail")):
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name=label)).to_be_focused()
        assert app.queue("mail").is_paused() is paused

    page.goto(f"{root}/jobs")
    page.keyboard.type("/absent\n")
    expect(page.get_by_text("No job matches")).to_be_visible()


def test_an_error_and_an_outage_are_shown(app, page, root, monkeypatch):
    job = app.send("task")
    page.goto(f"{root}/jobs/{job.id}")
    press(page, "Live")
    job.cancel()
    press(page, "Cancel")
    expect(page.get_by_role("status")).to_contain_text("Not done: job")

    def down():
        raise tarry.StoreUnavailable("the store refused")

    with monkeypatch.context() as outage:
        outage.setattr(app._core.store, "now", down)
        press(page, "Live")
        expect(page.get_by_role("alert")).to_have_text(
            "This page is out of date. The store refused."
        )
    expect(page.get_by_role("alert")).to_be_hidden()


def test_on_a_phone_every_page_fits_and_markup_stays_text(app, page, root):
    page.set_viewport_size({"width": 360, "height": 740})
    word = MARKUP + "w" * 150
    with with_sample_data(app, word) as jobs, app.worker(queues=word, cron=False):
        named = [f"/{kind}/{quote(word, safe='')}" for kind in ("schedules", "tasks")]
        for path in (
            *PAGES,
            f"/jobs/{jobs.failed.id}",
            *named,
            f"/limits/{quote(word, safe='')} rate",
        ):
            page.goto(root + path)
            assert MARKUP in page.locator("main").text_content(), path
            assert page.locator(".injected").count() == 0, path
            assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_times_and_colours_follow_the_viewer(app, page, root):
    job = app.send("task", at=datetime(2090, 1, 1, 20, 30, tzinfo=UTC))
    page.goto(f"{root}/jobs/{job.id}")
    expect(page.locator("dl").last).to_contain_text("2 Jan 2090, 03:30:00")

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_a_page_on_another_port_cannot_use_the_session(app, page, root):
    form = f'<form method="post" action="{root}/api/queues/mail/pause"><button>Go</button></form>'
    with serving(HTMLResponse(form)) as elsewhere:
        page.goto(elsewhere)
        with page.expect_response(f"{root}/api/**") as answer:
            press(page, "Go")
    assert answer.value.status == 403
    assert not app.queue("mail").is_paused()


def test_signing_out_and_in_again(page):
    press(page, "Sign out")
    for token, seen in (("not-the-right-token", "that is not a token"), (WRITE, "No jobs yet")):
        expect(page.get_by_label("Token")).to_be_visible()
        page.wait_for_load_state()
        page.get_by_label("Token").fill(token)
        press(page, "Sign in")
        expect(page.get_by_text(seen)).to_be_visible()


def test_a_workflow_is_followed_signalled_and_replayed_from_a_step(app, page, root):
    order = declare_order(app, MARKUP)
    with app.worker():
        job = order.enqueue(MARKUP)
        page.goto(f"{root}/jobs/{job.id}")
        steps = page.locator(".timeline li")
        expect(steps.last).to_contain_text("Waits for the signal approval until")
        expect(steps.nth(1).get_by_role("link", name="ship")).to_have_count(2)
        expect(page.get_by_label("Name")).to_have_value("approval")
        page.get_by_label("Value").fill("12345678901234567890")
        page.evaluate("refresh()")  # an update keeps what has been typed
        press(page, "Send signal")
        expect(page.locator("#result")).to_contain_text("12345678901234567890")

        press(page, "Replay from here approval")
        expect(page.locator("#state")).to_have_text("waiting")
        expect(page.get_by_label("Name")).to_have_value("approval")
        page.get_by_label("Value").fill("False")
        press(page, "Send signal")
        expect(steps.last).to_contain_text("ZeroDivisionError")
        expect(steps.first).to_contain_text("Undo: refund succeeded")
        expect(page.locator(".injected")).to_have_count(0)
        steps.first.get_by_role("link", name="refund").click()
        expect(page.get_by_text("Undoes a step of")).to_be_visible()
