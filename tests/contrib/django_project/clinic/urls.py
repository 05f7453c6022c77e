from django.contrib import auth
from django.http import HttpResponse
from django.urls import path

from clinic import tasks
from tarry.contrib import django as tarry_django

TOKEN = "a-token-for-tests-only"


def start(request, task):
    return HttpResponse(getattr(tasks, task).using(owner=request.user.pk).enqueue().id)


async def astart(request, task):
    return HttpResponse((await getattr(tasks, task).aenqueue()).id)


def sign_up(request, name):
    auth.login(request, auth.get_user_model().objects.create(username=name))
    return start(request, "who")


def menus(request, name):
    before = [tasks.menu(), tasks.menu()]
    sign_up(request, name)
    return HttpResponse(f"{before[-1]}, then {tasks.menu()}")


def leave(request):
    request.user.delete()
    return start(request, "awho")


def role_of(request):
    return "write" if request.user.is_superuser else "read" if request.user.is_staff else None


urlpatterns = [
    path("start/<task>", start),
    path("astart/<task>", astart),
    path("sign-up/<name>", sign_up),
    path("menus/<name>", menus),
    path("leave", leave),
    path("status/<uuid:job_id>", tarry_django.job_status),
    path("events/<job_id>", tarry_django.job_events),
    path("download/<job_id>", tarry_django.job_download),
    path("ops/tarry/", tarry_django.dashboard(auth=role_of)),
    path("robots/", tarry_django.dashboard(auth=TOKEN)),
]
