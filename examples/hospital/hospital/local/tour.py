"""The scenes of the demo. Each acts as a user would, and says only what it has observed."""

import email
import email.policy
import random
import re
import secrets
import shutil
import textwrap
import threading
import time
import zipfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import httpx
import pikepdf
from rich.console import Console
from rich.progress import Progress
from sqlalchemy import func, insert, select

import tarry
from hospital.local.stack import Failed, Stack
from hospital.models import Appointment, Doctor, Employee, Payment

FILES = PDF, EML, XLSX = "appointments.pdf", "appointments.eml", "roster.xlsx"
REPLICAS = 4

_console = Console(highlight=False, markup=False)


def say(text: str, indent: int = 0, style: str | None = None) -> None:
    width = min(_console.width, 100) - indent
    lines = textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)
    _console.print("\n".join(" " * indent + line for line in lines), style=style, soft_wrap=True)


def show(holds: object, text: str) -> None:
    if not holds:
        raise Failed(f"this did not hold: {text}")
    say(text, 3)


def _together(count: int, request: Callable[[int], httpx.Response]) -> list[httpx.Response]:
    line = threading.Barrier(count)

    def send(number: int) -> httpx.Response:
        line.wait()
        return request(number)

    with ThreadPoolExecutor(count) as pool:
        try:
            return list(pool.map(send, range(count)))
        finally:
            line.abort()  # after Ctrl-C, the threads that have started would wait for the rest


class Tour:
    def __init__(self, stack: Stack, app: tarry.App, output: Path) -> None:
        self.stack, self.app, self.output = stack, app, output
        self.standins, self.upstream = stack.standins, stack.standins.upstream
        addresses = [stack.start_web(), stack.start_web()]
        self.doomed = stack.start_worker("--lease", "4")
        self.clerks = [stack.client(address, "Bangkok clerk") for address in addresses]
        self.clerk, self.admin = self.clerks[0], stack.client(addresses[0], "Bangkok admin")

    def give(self) -> None:
        say(f"Jobs, schedules, breakers and the cache all live in {self.app!r}.")
        scenes = [self.cache, self.booking, self.export, self.breaker, self.roster]
        scenes += [self.ticks, self.payments]
        for number, scene in enumerate(scenes, 1):
            say("")
            say(f"{number}. {scene.__doc__}", style="bold")
            scene()

    def cache(self) -> None:
        """100 callers, one query"""

        def queries() -> int:
            return sum(p.output().count("Querying the doctors") for p in self.stack.processes)

        self.app.cache.invalidate_tag("doctors:Bangkok")
        answers = _together(100, lambda n: self.clerks[n % 2].get("/doctors"))
        lists = {answer.raise_for_status().text for answer in answers}
        show(
            queries() == len(lists) == 1,
            f"{len(answers)} requests at once for the doctor list, on 2 web servers with an "
            f"empty cache, made {queries()} query.",
        )
        self.doctor = doctor = answers[0].json()[0]
        other = "Radiology" if doctor["specialty"] == "Cardiology" else "Cardiology"
        edit = doctor | {"specialty": other}
        self.admin.put(f"/doctors/{doctor['id']}", json=edit).raise_for_status()
        began = time.monotonic()
        self.stack.until(
            lambda: self.clerks[1].get("/doctors").json()[0]["specialty"] == other, "the edit", 30
        )
        say(f"An edit on one server showed on the other {time.monotonic() - began:.2f} s later.", 3)

    def booking(self) -> None:
        """Two requests for one slot, and one appointment's emails in order"""
        day = date.today() + timedelta(random.randrange(20, 700))
        body = {"doctor_id": self.doctor["id"], "day": str(day), "slot": "09:00"}
        bodies = [body | {"patient": f"Sample {n}", "email": "p@example.com"} for n in (1, 2)]
        self.standins.smtp.refusal = "451 Try again later"
        answers = _together(2, lambda n: self.clerks[n].post("/appointments", json=bodies[n]))
        won, lost = sorted(answers, key=lambda answer: answer.status_code)
        codes = won.status_code, lost.status_code
        show(codes == (201, 409), "One was booked ({}) and one refused ({}).".format(*codes))

        self.stack.until(lambda: self._first("/emails")["job"]["problem"], "the refusal")
        self.standins.smtp.refusal = None
        self.clerk.delete(f"/appointments/{won.json()['id']}?version=1").raise_for_status()
        booked, cancelled = (self._mail_with(f"{news}: {day}") for news in ("booked", "cancelled"))
        show(
            booked.name < cancelled.name,
            "The mail server refused the confirmation, and then the patient cancelled. "
            "The second email waited for the retry of the first.",
        )

    def export(self) -> None:
        """An export outlives its worker and the mail server"""
        start, end = date.today() - timedelta(365), date.today()
        rows = self._count(
            select(func.count(Appointment.id))
            .join(Doctor)
            .where(Doctor.branch == "Bangkok", Appointment.day.between(start, end))
        )
        self.standins.smtp.refusal = "451 Try again later"
        for _ in range(5):  # on a fast machine, the export may end before the kill
            answer = self.clerk.post(
                "/exports/appointments", json={"start": str(start), "end": str(end)}
            )
            job = self._job(answer)
            self._watch(job, lambda status: status.progress)
            self.doomed.kill()
            if not (cut := job.status()).ended:
                break
            self.doomed = self.stack.start_worker("--lease", "4")
        took = answer.elapsed.total_seconds() * 1000
        show(
            answer.status_code == 202,
            f"Asking for {rows:,} appointments as a PDF was answered in {took:.0f} ms, with 202.",
        )
        done = cut.progress.done if cut.progress else 0
        show(cut.state == "running", f"kill -9 ended its worker, last seen at row {done:,.0f}.")
        self.replicas = [self.stack.start_worker() for _ in range(REPLICAS)]
        began = time.monotonic()
        taken = self._watch(job, lambda status: status.worker not in (cut.worker, None))
        show(
            taken.attempt == cut.attempt,
            f"{REPLICAS} new workers were started. One took the job over after "
            f"{time.monotonic() - began:.0f} s, and no attempt was used up.",
        )

        ended = self._watch(job, lambda status: status.ended)
        download = self.clerk.get(f"/jobs/{job.id}/file").raise_for_status().content
        why = self.stack.until(lambda: self._first("/exports")["email"]["problem"], "the refusal")
        say(f"The PDF could be downloaded, while its email waited to be tried again: {why}", 3)
        self.standins.smtp.refusal = None

        received = shutil.copy(
            self._mail_with(self._first("/exports")["email"]["id"]), self.output / EML
        )
        message = email.message_from_bytes(Path(received).read_bytes(), policy=email.policy.default)
        attached = next(message.iter_attachments()).get_content()
        (self.output / PDF).write_bytes(attached)
        with pikepdf.open(self.output / PDF) as document:
            pages = len(document.pages)
        show(
            attached == download and ended.progress and ended.progress.done == rows,
            f"The email came with {rows:,} rows on {pages} pages. The download is the same file.",
        )

    def breaker(self) -> None:
        """The central API goes down"""
        breaker, requests = self.app.breaker("central"), self.upstream.central_requests
        breaker.reset()

        def current() -> list[bool]:
            answers = self.clerk.get("/patients/7/coverage").json()
            return [bool((answers.get(t) or {}).get("current")) for t in ("insurance", "referral")]

        self.stack.until(lambda: all(" serves " in p.output() for p in self.replicas), "workers")
        # On a busy machine a lookup can run out of its 3 s, so the tour asks again.
        self.stack.until(lambda: all(current()), "current answers", 60)
        say("Two lookups about a patient got current answers. Each was a job, under one rate.", 3)
        self.upstream.tokens.clear()
        self.stack.until(lambda: all(current()), "a new token", 60)
        say("The token expired. The client got a new one, and tried again.", 3)

        self.upstream.central_is_down, before = True, len(requests)
        self.stack.until(lambda: not any(current()) and breaker.state() != "closed", "the breaker")
        say(f"It went down. After {len(requests) - before} failed calls the breaker opened.", 3)
        began, before = time.monotonic(), len(requests)
        answers = _together(10, lambda n: self.clerks[1].get("/patients/7/coverage"))
        old = sum(not one["current"] for answer in answers for one in answer.json().values())
        show(
            old == 2 * len(answers) and len(requests) - before < old,
            f"The other web server answered {old} lookups with the last known values, "
            f"and {len(requests) - before} calls reached the API.",
        )
        self.upstream.central_is_down = False
        self.stack.until(lambda: all(current()) and breaker.state() == "closed", "the probe")
        say(f"It came back. A probe closed the breaker after {time.monotonic() - began:.0f} s.", 3)

    def roster(self) -> None:
        """The staff roster goes out by SFTP"""
        refused = self.clerk.post("/roster").status_code
        show(refused == 403, f"A clerk may not send it ({refused}). An admin may.")
        job = self._job(self.admin.post("/roster"))
        ended = self._watch(job, lambda status: status.ended)
        if ended.state != "succeeded":
            raise Failed(f"the roster's job ended {ended.state}: {ended.errors}")
        logged = self.admin.get("/transfers").json()[0]
        shutil.copy(self.standins.uploads / logged["name"], self.output / XLSX)
        with zipfile.ZipFile(self.output / XLSX) as workbook:
            rows = len(re.findall(b"<row ", workbook.read("xl/worksheets/sheet1.xml"))) - 1
        employees = self._count(select(func.count(Employee.id)))
        show(
            rows == employees == logged["rows"] and logged["error"] is None,
            f"{logged['name']} arrived with {rows:,} of {employees:,} employees, "
            "and is in the transfer log.",
        )

    def ticks(self) -> None:
        """One run for each tick, on four workers"""
        say("For this tour, fund rates are fetched every 2 s. Every worker fires schedules.", 3)
        fetched = self.upstream.rate_requests
        before = len(fetched)
        self.stack.until(lambda: len(set(fetched[before:])) >= 5, "five ticks")
        runs = Counter(fetched[before:])
        self.stack.check()
        show(
            set(runs.values()) == {1},
            f"With {len(self.replicas)} workers up, the partner saw {len(runs)} ticks and "
            f"{runs.total()} requests: {', '.join(tick[11:] for tick in runs)}.",
        )

    def payments(self) -> None:
        """A payment run is a workflow that waits for the bank"""
        with self.stack.database.begin() as connection:  # an earlier tour may have paid all
            reference = f"PAY-{secrets.randbelow(10**9)}"
            new = {"reference": reference, "payee": "Sample payee", "account": "0", "satang": 100}
            connection.execute(insert(Payment), new)

        def bank() -> Any:
            return self.admin.get("/bank").raise_for_status().json()

        pending = bank()["pending"]
        job = self._job(self.admin.post("/bank/payments", json={"wait": 1}))
        ended = self._watch(job, lambda status: status.ended)
        self._mail_with(f"Bank file {bank()['files'][0]['id']} is withdrawn")
        show(
            ended.errors[-1].type == "SignalTimeout" and bank()["pending"] == pending,
            f"The first run gave the bank 1 s, and got no results. It undid itself: its "
            f"{pending} payments are pending again, and the admin has an email.",
        )

        job = self._job(self.admin.post("/bank/payments"))
        waiting = self._watch(job, lambda status: status.state == "waiting")
        again = self.admin.post("/bank/payments")
        show(
            again.status_code == 409 and bank()["files"][0]["unanswered"] == pending,
            f"The second run made its file, and is {waiting.reason}. "
            f"Another press gets: {again.json().get('detail')}",
        )
        for worker in self.replicas:
            worker.kill()
        results = self.admin.get("/bank/sample-results.csv").raise_for_status().content
        self._job(self.admin.post("/bank/results", content=results))
        show(
            job.status().state == "waiting",
            f"kill -9 ended all {REPLICAS} workers while it waited. Then the results came.",
        )
        self.stack.start_worker()
        ended = self._watch(job, lambda status: status.ended)
        file, *older = bank()["files"]
        self._mail_with(f"Bank file {file['id']} is answered")
        show(
            ended.state == "succeeded" and not file["unanswered"] and older[0]["withdrawn"],
            f"A new worker imported them and resumed the run, which {ended.state} without making "
            f"its file again. Its steps: {', '.join(step.name for step in job.steps())}.",
        )

    def _job(self, accepted: httpx.Response) -> tarry.Job[Any]:
        return self.app.job(accepted.raise_for_status().json()["id"])

    def _first(self, path: str) -> Any:
        return self.clerk.get(path).raise_for_status().json()[0]

    def _watch(
        self, job: tarry.Job[Any], enough: Callable[[tarry.JobStatus], object]
    ) -> tarry.JobStatus:
        with Progress(console=_console, transient=True, disable=not _console.is_terminal) as bars:
            bar = bars.add_task("", total=1)

            def look() -> tarry.JobStatus | None:
                status = job.status()
                fraction = status.progress.fraction if status.progress else 0
                bars.update(bar, completed=fraction, description=f"  {status.state:10}")
                return status if enough(status) or status.ended else None

            return self.stack.until(look, f"job {job.id}")

    def _mail_with(self, text: str) -> Path:
        def find() -> Path | None:
            mails = self.standins.mailbox.glob("*.eml")  # named by the time of arrival
            return next((mail for mail in mails if text.encode() in mail.read_bytes()), None)

        return self.stack.until(find, "an email")

    def _count(self, query: Any) -> int:
        with self.stack.database.connect() as connection:
            return int(connection.scalar(query))
