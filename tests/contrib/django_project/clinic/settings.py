import json
import os

SECRET_KEY = "for tests only"
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "clinic.urls"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "tarry.contrib.django",
    "clinic",
]
MIGRATION_MODULES = {"auth": None, "contenttypes": None}  # quicker: the tables are made directly
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "tarry.contrib.django.CarryUserMiddleware",
]
DATABASES = {
    "default": json.loads(os.environ["CLINIC_DATABASE"]),
    "archive": {"ENGINE": "django.db.backends.sqlite3", "NAME": "archive.db"},
}
TARRY = {"IMPORTS": ["clinic.letters"], **json.loads(os.environ.get("CLINIC_TARRY", "{}"))}
TASKS = {
    "default": {"BACKEND": "tarry.contrib.django.backend.TarryBackend", "QUEUES": []},
    "patient": {
        "BACKEND": "tarry.contrib.django.backend.TarryBackend",
        "OPTIONS": {"attempts": 3},
    },
}
