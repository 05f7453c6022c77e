"""`python -m hospital.serve`, with its real worker, used in a real browser."""

import re
import signal

import pytest
from playwright.sync_api import expect

from hospital.local.standins import StandIns
from tests.example.conftest import mails
from tests.example.running import Command
from tests.example.test_demo import wait
from tests.example.test_screens import browser, download, go, press  # noqa: F401
from tests.support.waiting import until

pytestmark = [pytest.mark.soak, pytest.mark.slow]


def test_its_links_lead_to_a_working_application(browser, tmp_path):  # noqa: F811
    with (
        StandIns(tmp_path) as own,  # a setting replaces the mail server that `serve` starts
        Command(
            "hospital.serve", tmp_path, HOSPITAL_SMTP_URL=own.settings["HOSPITAL_SMTP_URL"]
        ) as serve,
        browser.new_context() as context,
    ):
        wait(serve, lambda: "Ctrl-C" in serve.output())
        links = dict(re.findall(r"Sign in as (\w+ \w+) +(\S+)", serve.output()))
        page = context.new_page()
        page.goto(links["Bangkok admin"])
        go(page, "Exports").get_by_label("Format").select_option("csv")
        press(page, "Export")
        assert len(download(page, "appointments-").read_bytes().splitlines()) == 10_001
        until(lambda: len(mails(own)) == 1)
        assert page.request.get(page.url.partition("#")[0] + "openapi.json").ok

        page.get_by_role("link", name="Job dashboard").click()
        expect(page.get_by_role("link", name="exports").first).to_be_visible()

        assert serve.running()
        serve.popen.send_signal(signal.SIGTERM)
        until(lambda: not serve.running() and not serve.left_behind(), 60)
