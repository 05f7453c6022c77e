"""Views that show users their own jobs."""

from typing import Any

from django.core.handlers.asgi import ASGIRequest
from django.db.transaction import non_atomic_requests
from django.http import HttpResponse, StreamingHttpResponse

from tarry.contrib import _owned
from tarry.contrib._owned import Answer, Owner
from tarry.contrib.django._setup import project_app
from tarry.contrib.django._user import user_of

_USER: Any = object()


def _owner(request: Any, given: Owner) -> Owner:
    if given is not _USER:
        return given
    return str(user.pk) if (user := user_of(request)) else None


def _json(answer: Answer) -> HttpResponse:
    return HttpResponse(answer.body, "application/json", answer.status, headers=_owned.HEADERS)


@non_atomic_requests
def job_status(
    request: Any, job_id: object, *, owner: Owner = _USER, show_result: bool = False
) -> HttpResponse:
    """A job's state and progress as JSON, if `owner`, by default the user's key, owns it."""
    return _json(_owned.status(project_app(), str(job_id), _owner(request, owner), show_result))


@non_atomic_requests
def job_events(
    request: Any, job_id: object, *, owner: Owner = _USER, show_result: bool = False
) -> HttpResponse | StreamingHttpResponse:
    """What `job_status` gives, as a server-sent event at each change until the job ends."""
    question = (project_app(), str(job_id), _owner(request, owner), show_result)
    if (first := _owned.status(*question)).status != 200:
        return _json(first)
    # Django gathers a stream of the wrong kind to its end before it sends any of it.
    events = _owned.aevents if isinstance(request, ASGIRequest) else _owned.events
    return StreamingHttpResponse(
        events(first, *question), "text/event-stream", headers=_owned.STREAM_HEADERS
    )


@non_atomic_requests
def job_download(
    request: Any, job_id: object, *, owner: Owner = _USER
) -> HttpResponse | StreamingHttpResponse:
    """The `File` that the job returned, streamed as an attachment. 409 until the job has ended."""
    file = _owned.download(project_app(), str(job_id), _owner(request, owner))
    if isinstance(file, Answer):
        return _json(file)
    chunks = file.achunks() if isinstance(request, ASGIRequest) else file.chunks()
    return StreamingHttpResponse(chunks, headers=_owned.download_headers(file))
