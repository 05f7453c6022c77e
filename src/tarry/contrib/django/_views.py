"""Views that show users their own jobs."""

from typing import Any

from django.core.handlers.asgi import ASGIRequest
from django.db.transaction import non_atomic_requests
from django.http import HttpResponse, StreamingHttpResponse

from tarry.contrib import _job_views
from tarry.contrib._job_views import JsonReply, Owner
from tarry.contrib.django._setup import project_app
from tarry.contrib.django._user import user_of

_USER: Any = object()


def _owner(request: Any, given: Owner) -> Owner:
    if given is not _USER:
        return given
    return str(user.pk) if (user := user_of(request)) else None


def _json(reply: JsonReply) -> HttpResponse:
    return HttpResponse(reply.body, "application/json", reply.status, headers=_job_views.HEADERS)


@non_atomic_requests
def job_status(
    request: Any, job_id: object, *, owner: Owner = _USER, show_result: bool = False
) -> HttpResponse:
    """Respond with a job's state and progress, as JSON.

    Args:
        request: Django's request.
        job_id: The job's id.
        owner: Who is asking. The default is the primary key of the request's user.
        show_result: If true, the JSON includes the job's result.

    Returns:
        The response. Its status is 404 if the job doesn't exist or has another owner, and 503 if
        the store is down.

    Example:
        urlpatterns = [path("jobs/<job_id>", job_status)]
    """
    return _json(_job_views.status(project_app(), str(job_id), _owner(request, owner), show_result))


@non_atomic_requests
def job_events(
    request: Any, job_id: object, *, owner: Owner = _USER, show_result: bool = False
) -> HttpResponse | StreamingHttpResponse:
    """Stream the JSON of `job_status` as server-sent events, one for each change.

    The stream ends when the job ends. Under WSGI, an open stream holds one of the server's threads.

    Args:
        request: Django's request.
        job_id: The job's id.
        owner: Who is asking. The default is the primary key of the request's user.
        show_result: If true, the JSON includes the job's result.

    Returns:
        The streaming response, or the same 404 or 503 as `job_status`.
    """
    query = (project_app(), str(job_id), _owner(request, owner), show_result)
    if (first := _job_views.status(*query)).status != 200:
        return _json(first)
    # Django buffers the whole of a sync stream under ASGI, and of an async stream under WSGI.
    events = _job_views.aevents if isinstance(request, ASGIRequest) else _job_views.events
    return StreamingHttpResponse(
        events(first, *query), "text/event-stream", headers=_job_views.STREAM_HEADERS
    )


@non_atomic_requests
def job_download(
    request: Any, job_id: object, *, owner: Owner = _USER
) -> HttpResponse | StreamingHttpResponse:
    """Stream the `File` that a job returned, as an attachment.

    Args:
        request: Django's request.
        job_id: The job's id.
        owner: Who is asking. The default is the primary key of the request's user.

    Returns:
        The response. Its status is 409 until the job has ended, and 503 if the store is down. It
        is 404 if the job doesn't exist, has another owner, or has no file.
    """
    file = _job_views.download(project_app(), str(job_id), _owner(request, owner))
    if isinstance(file, JsonReply):
        return _json(file)
    chunks = file.achunks() if isinstance(request, ASGIRequest) else file.chunks()
    return StreamingHttpResponse(chunks, headers=_job_views.download_headers(file))
