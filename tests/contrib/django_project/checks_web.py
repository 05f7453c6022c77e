"""Requests, through Django's WSGI and ASGI handlers."""

import asyncio
import io
import json
import logging
import uuid

import pytest
from clinic.urls import TOKEN
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.test import AsyncClient, Client
from django.urls import reverse

import tarry
from tarry.contrib.django import CarryUserMiddleware, current_user
from tarry.testing import drain


@pytest.fixture(params=[Client, AsyncClient], ids=["wsgi", "asgi"])
def visitor(request, app):
    """Makes a browser, with a new user if it is given the fields of one."""

    class Visitor:
        def __init__(self, **fields):
            self.client = request.param(enforce_csrf_checks=True)
            if fields:
                self.user = User.objects.create(username=uuid.uuid4().hex, **fields)
                self.client.force_login(self.user)

        def ask(self, path, method="get", **options):
            answer = getattr(self.client, method)(path, **options)
            return loop.run(answer) if request.param is AsyncClient else answer

        def start(self, path):
            return app.job(self.ask(path).content.decode())

        def stream(self, answer):
            assert answer.is_async == (request.param is AsyncClient)
            parts = answer.streaming_content
            if not answer.is_async:
                return parts

            async def part():
                return await anext(parts, None)

            return iter(lambda: loop.run(part()), None)

    with asyncio.Runner() as loop:
        yield Visitor


@pytest.mark.parametrize("path", ["/start/who", "/astart/who", "/start/awho"])
def test_each_job_gets_the_user_of_its_own_request(app, visitor, path):
    ann, bo = visitor(is_active=True), visitor(is_active=True)
    jobs = [each.start(path) for each in (ann, visitor(), bo)]
    assert current_user() is None
    drain(app)
    assert [job.result(0) for job in jobs] == [ann.user.username, None, bo.user.username]


def test_the_user_goes_on_to_the_jobs_of_a_job(app, visitor):
    job = (ann := visitor(is_active=True)).start("/start/delegate")
    drain(app)
    assert app.job(job.result(0)).result(0) == ann.user.username


def test_a_view_may_log_its_user_in_or_delete_them(app, visitor):
    name, browser = uuid.uuid4().hex, visitor()
    welcome = browser.start(f"/sign-up/{name}")
    drain(app)
    earlier, farewell = browser.start("/start/who"), browser.start("/leave")
    drain(app)
    assert [job.result(0) for job in (welcome, earlier, farewell)] == [name, None, None]


def test_cached_values_follow_the_user_through_a_login(visitor):
    name = uuid.uuid4().hex
    assert visitor().ask(f"/menus/{name}").content.decode() == f"menu of None, then menu of {name}"


def test_the_middleware_says_where_it_belongs(app):
    with pytest.raises(tarry.ConfigError, match="after AuthenticationMiddleware"):
        CarryUserMiddleware(lambda request: None)(object())


def test_only_the_owner_follows_a_job_and_downloads_its_file(app, visitor):
    ann, strangers = visitor(is_active=True), [visitor(), visitor(is_active=True)]
    job = ann.start("/start/export")
    assert ann.ask(f"/status/{job.id}").json()["state"] == "ready"
    assert ann.ask(f"/download/{job.id}").status_code == 409
    events = ann.stream(ann.ask(f"/events/{job.id}"))
    assert json.loads(next(events)[6:])["state"] == "ready"
    drain(app)
    assert [json.loads(event[6:])["state"] for event in events] == ["succeeded"]

    answer = ann.ask(f"/download/{job.id}")
    assert answer["Content-Type"] == "text/csv"
    assert b"".join(ann.stream(answer)) == b"a,b\n" * 400_000
    paths = [f"/{view}/{job.id}" for view in ("status", "events", "download")]
    assert {each.ask(path).status_code for each in strangers for path in paths} == {404}


def test_the_dashboard_follows_the_projects_roles(app, visitor, caplog):
    job = app.send("unknown", delay=60)
    staff, admin = visitor(is_staff=True), visitor(is_superuser=True)
    page, cancel = f"/ops/tarry/jobs/{job.id}", f"/ops/tarry/api/jobs/{job.id}/cancel"

    def post(who, origin="http://testserver"):
        options = {"data": "", "content_type": "text/plain", "headers": {"Origin": origin}}
        return who.ask(cancel, "post", **options).status_code

    assert [who.ask(page).status_code for who in (visitor(), visitor(is_active=True))] == [401] * 2
    answer = staff.ask(page)
    assert 'href="/ops/tarry/' in answer.content.decode()
    assert "default-src" in answer["Content-Security-Policy"]
    assert staff.ask("/ops/tarry/").status_code == 200
    assert staff.ask("/ops/tarry/api/jobs?state=nonsense").status_code == 400
    assert (post(staff), post(admin, "http://elsewhere.test")) == (403, 403)
    assert job.status().state == "scheduled"
    with caplog.at_level(logging.INFO, "tarry.audit"):
        assert post(admin) == 200
    assert job.status().state == "cancelled"
    assert admin.user.username in caplog.text
    assert reverse("tarry-dashboard") in ("/ops/tarry/", "/robots/")


def test_a_token_opens_the_dashboard_and_its_api(app, visitor):
    robot, person = visitor(), visitor()
    request = {"data": {"task": "clinic.tasks.awho"}, "content_type": "application/json"}
    assert robot.ask("/robots/api/jobs", "post", **request).status_code == 401
    login = {"Authorization": f"Bearer {TOKEN}"}
    answer = robot.ask("/robots/api/jobs", "post", **request, headers=login)
    assert answer["Location"] == f"/robots/api/jobs/{answer.json()['id']}"

    form = {"data": f"token={TOKEN}", "content_type": "application/x-www-form-urlencoded"}
    assert person.ask("/robots/login", "post", **form).status_code == 204
    assert person.ask(answer["Location"]).json()["state"] == "ready"


def test_the_command_can_be_called_from_code(app):
    job, output = app.send("clinic.tasks.awho"), io.StringIO()
    call_command("tarry", "job", job.id, "--json", stdout=output)
    assert json.loads(output.getvalue())["state"] == "ready"
    with pytest.raises(CommandError, match="tarry job failed"):
        call_command("tarry", "job", "no-such-id")
