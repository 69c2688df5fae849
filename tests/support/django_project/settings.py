import json
import os

import django

SECRET_KEY = "only for tests"
TIME_ZONE = "Asia/Bangkok"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
INSTALLED_APPS = ["skiplock.integrations.django", "shop"]
GIVEN = json.loads(os.environ["SETTINGS"])
if TASKS_API := GIVEN.get("TASKS_API", "django.tasks" if django.VERSION >= (6,) else None):
    OURS = {"BACKEND": "skiplock.integrations.django.Backend", "QUEUES": ["default", "billing"]}
    TASKS = {
        "default": OURS,
        "now": {"BACKEND": f"{TASKS_API}.backends.immediate.ImmediateBackend"},
    }
globals().update(GIVEN)
