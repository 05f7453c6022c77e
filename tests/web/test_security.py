"""Who gets in, and what a page of another site can and cannot do."""

import logging
import time

import pytest
from starlette.testclient import TestClient

import tarry
import tarry.web
from tarry._stores.contract import JobFilter
from tarry.web._application import ROUTES
from tests.web.support import AUTH, READ, WRITE, bearer, client_of, text, with_sample_data

pytestmark = [pytest.mark.logic, pytest.mark.stores("memory")]

PAUSE = "/api/queues/mail/pause"


@pytest.fixture
def every_route(app):
    with with_sample_data(app, "secret-word") as jobs:
        names = {"id": jobs.failed.id, "name": "secret-word"}
        others = {"batches": {"id": app.batch([]).id}, "limits": {"name": "secret-word rate"}}
        found = [
            (r.method, r.path.format(**next((v for k, v in others.items() if k in r.path), names)))
            for r in ROUTES
        ]
        yield [(m, path.replace("static/secret-word", "static/theme.css")) for m, path in found]


def stored(app):
    records = app._core.store.scan("", 10_000)
    kept = {r.key: r.value for r in records if not r.key.startswith(("lock", "cache"))}  # renewed
    return kept, app._core.store.find(JobFilter(), 1000)


@pytest.mark.parametrize("auth", [AUTH, lambda request: None], ids=["token", "function"])
def test_a_user_without_a_token_reaches_nothing_but_healthz(app, every_route, auth):
    before = stored(app)
    for token in (None, "not-the-right-token"):
        with client_of(app, token, auth) as client:
            for method, path in [*every_route, ("GET", "/nowhere"), ("DELETE", "/api/jobs")]:
                response = client.request(method, path)
                assert response.status_code == 401, path
                assert "secret-word" not in response.text
                assert app._core.namespace not in response.text
            assert client.get("/healthz").text == "ok\n"
    assert stored(app) == before


def test_a_reader_sees_everything_and_changes_nothing(app, every_route):
    before = stored(app)
    with client_of(app, READ) as client:
        for method, path in every_route:
            response = client.request(method, path)
            assert response.status_code == (200 if method == "GET" else 403), path
            assert 'hx-post="/api' not in response.text
    assert stored(app) == before


@pytest.mark.slow
def test_only_post_changes_anything(app, client, every_route):
    before = stored(app)
    for _, path in every_route:
        for method in ("GET", "HEAD"):
            client.request(method, f"{path}?state=failed")
        for method in ("PUT", "DELETE", "OPTIONS"):
            assert client.request(method, path).status_code == 405
    assert stored(app) == before


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://testserver"},
        {"Origin": "http://elsewhere.test"},
        {"Origin": "http://testserver:81"},
        {"Origin": "null"},
    ],
)
def test_a_cross_origin_post_is_refused(app, client, every_route, headers):
    before = stored(app)
    for path in ["/login", "/logout", *(p for method, p in every_route if method == "POST")]:
        assert client.post(path, headers=headers).status_code == 403
    assert stored(app) == before


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://testserver"},
        {"Origin": "https://testserver"},  # behind a proxy that ends TLS
        {"Sec-Fetch-Site": "same-origin", "Origin": "https://public.test"},
    ],
)
def test_the_dashboards_own_post_is_accepted(app, client, headers):
    assert client.post(PAUSE, headers=headers).status_code == 200
    assert app.queue("mail").is_paused()


def test_every_answer_has_a_strict_policy(app, client, every_route):
    answers = [client.get(path) for _, path in every_route]
    for response in [*answers, client.get("/", headers=bearer("wrong")), client.get("/nowhere")]:
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["cache-control"].startswith(("no-store", "private"))


def test_a_session_stands_for_its_token_until_either_ends(app, monkeypatch):
    with client_of(app, None) as client:
        assert client.post("/login", data={"token": "not-the-right-token"}).status_code == 401
        cookie = client.post("/login", data={"token": f" {READ}\n"}).headers["set-cookie"]
        assert "HttpOnly" in cookie
        assert "SameSite=lax" in cookie
        assert READ not in cookie
        assert client.get("/api/queues").status_code == 200
        assert client.post(PAUSE).status_code == 403
        client.post("/logout")
        assert client.get("/api/queues").status_code == 401

    def status(cookie, auth=AUTH):
        return client_of(app, None, auth).get("/api/queues", headers={"Cookie": cookie}).status_code

    session = cookie.partition(";")[0]
    assert status(session) == 200
    assert status(session.replace("=1", "=2")) == 401
    assert status(session, auth=WRITE) == 401
    in_eight_days = time.time() + 8 * 86400
    monkeypatch.setattr(time, "time", lambda: in_eight_days)
    assert status(session) == 401


def test_a_session_over_https_is_never_sent_in_the_clear(app):
    client = TestClient(tarry.web.asgi(app, auth=WRITE), base_url="https://testserver")
    assert "Secure" in client.post("/login", data={"token": WRITE}).headers["set-cookie"]


def role_in_header(request):
    return request.headers.get("x-role")


async def async_role_in_header(request):
    return role_in_header(request)


@pytest.mark.parametrize("auth", [role_in_header, async_role_in_header])
def test_a_function_gives_the_role(app, auth):
    with client_of(app, None, auth) as client:
        assert "Sign in to the application" in text(client.get("/"), 401)
        assert client.post(PAUSE, headers={"X-Role": "read"}).status_code == 403
        assert client.post(PAUSE, headers={"X-Role": "write"}).status_code == 200


@pytest.mark.parametrize("given", [True, "admin", ("admin", "name"), object()], ids=type)
def test_a_function_that_gives_no_role_lets_nobody_in(app, given):
    with pytest.raises(tarry.ConfigError, match="auth must give"):
        client_of(app, None, lambda request: given).get("/api/jobs")


@pytest.mark.parametrize("auth", [None, "", "short", " " * 20, {}, {WRITE: "admin"}, True])
def test_auth_that_protects_nothing_is_refused(app, auth):
    with pytest.raises(tarry.ConfigError):
        tarry.web.asgi(app, auth=auth)


def test_writes_are_logged_with_who_did_them(app, client, caplog):
    caplog.set_level(logging.INFO, "tarry.audit")
    made = client.post("/api/jobs", json={"task": "export", "args": {"password": "hunter2"}}).json()
    client.post(PAUSE, headers=bearer(READ))
    client.post("/api/queues/a%1B%5B2Jb/pause")
    client.get("/api/jobs")

    assert [r.getMessage() for r in caplog.records if r.name == "tarry.audit"] == [
        f"night-shift at testclient: POST /api/jobs: 201 /api/jobs/{made['id']}",
        f"the token's holder at testclient: POST {PAUSE}: 403",
        r"night-shift at testclient: POST /api/queues/a\x1b[2Jb/pause: 400",
    ]


def test_hidden_arguments_are_neither_shown_nor_searchable(app, client):
    @app.task(name="sign_up", hide_args=["password"])
    def sign_up(user: str, password: str) -> None: ...

    job = sign_up.enqueue("north-ward", "hunter2")
    app._engine.tasks.clear()  # as when the dashboard has only a URL

    assert 'user "north-ward" password hidden' in text(client.get(f"/jobs/{job.id}"))
    assert client.get(f"/api/jobs/{job.id}/args").json() == {
        "args": {"user": "north-ward"},
        "hidden": ["password"],
    }
    assert len(client.get("/api/jobs?q=north-ward").json()["jobs"]) == 1
    assert client.get("/api/jobs?q=hunter2").json()["jobs"] == []


@pytest.mark.parametrize("name", ["..%2F_site.py", "%2E%2E/_templates/base.html", "vendor"])
def test_only_the_packaged_files_are_served(client, name):
    assert client.get(f"/static/{name}").status_code == 404
