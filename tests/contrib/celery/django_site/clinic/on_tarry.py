"""All that the project changes."""

import os

import tarry.contrib.celery  # noqa: F401
from clinic.settings import *  # noqa: F403

CELERY_BROKER_URL = "tarry+" + os.environ["TARRY_URL"]
CELERY_RESULT_BACKEND = os.environ.get("RESULT_BACKEND", CELERY_BROKER_URL)
