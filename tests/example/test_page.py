"""`python -m hospital.serve`, used in a real browser."""

import os
import re
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from hospital.local.standins import StandIns
from tests.example.conftest import mails
from tests.example.running import Command
from tests.example.test_demo import wait
from tests.support.server import binary
from tests.support.waiting import until

pytestmark = [pytest.mark.soak, pytest.mark.slow]

PATIENT = "<b>ผู้ป่วยตัวอย่าง</b> Mẫu"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=binary("chromium", "chromium"))
        page = browser.new_page(locale="en-GB")
        page.set_default_timeout(90_000)
        yield page
        browser.close()


def submit(page, form, outcome):
    page.locator(f"#{form} button").click()
    status = page.locator(f"#{form} [role=status]")
    expect(status).to_contain_text(outcome, timeout=90_000)


def download(page, link):
    with page.expect_download() as started:
        page.get_by_role("link", name=link).click()
    return Path(started.value.path())


def test_a_user_books_exports_and_imports(page, tmp_path):
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    with (
        StandIns(tmp_path) as own,  # a setting replaces the mail server that `serve` starts
        Command(
            "hospital.serve", tmp_path, HOSPITAL_SMTP_URL=own.settings["HOSPITAL_SMTP_URL"]
        ) as serve,
    ):
        wait(serve, lambda: "Ctrl-C" in serve.output())
        links = dict(re.findall(r"Sign in as (\w+ \w+) +(\S+)", serve.output()))
        page.goto(links["Bangkok clerk"].partition("#")[0])
        page.get_by_text("Open one of the sign-in links").wait_for()

        page.goto(links["Bangkok clerk"])
        page.get_by_label("Patient").fill(PATIENT)
        assert "#" not in page.url
        assert page.locator("form:visible").count() == 2
        submit(page, "book", f"Booked {PATIENT} for")
        submit(page, "book", "That slot is taken.")

        start = page.get_by_label("From").input_value()
        page.get_by_label("From").fill("2099-01-01")
        submit(page, "export", "the end is before the start")
        page.get_by_label("From").fill(start)
        page.get_by_label("Format").select_option("csv")
        own.smtp.is_stalled = True  # which keeps the job running
        submit(page, "export", "Rendering 10,000 of 10,000")
        assert page.locator("#export progress").evaluate("bar => bar.value") == 1
        own.smtp.is_stalled = False
        assert len(download(page, "appointments-").read_bytes().splitlines()) == 10_001
        until(lambda: len(mails(own)) == 2)

        page.goto(links["Bangkok admin"])
        submit(page, "payments", "Ready: payments-")
        page.get_by_label("File").set_input_files(download(page, "this sample"))
        submit(page, "results", "Line 5: the date '02/01/2027' could be")
        page.get_by_label("01/02/2027 means").select_option("dmy")
        submit(page, "results", "Imported 2.")
        submit(page, "roster", "Sent: roster-")
        assert page.request.get(f"{page.url}openapi.json").ok

        if shots := os.environ.get("TARRY_TEST_SCREENSHOTS"):
            page.screenshot(path=f"{shots}/hospital.png", full_page=True)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.get_by_role("link", name="Job dashboard").click()
        page.get_by_role("link", name="exports").first.wait_for()
        assert errors == []

        assert serve.running()
        serve.popen.send_signal(signal.SIGTERM)
        until(lambda: not serve.running() and not serve.left_behind(), 60)
