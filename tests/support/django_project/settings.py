import json
import os

import django

SECRET_KEY = "only for tests"
TIME_ZONE = "Asia/Bangkok"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
INSTALLED_APPS = ["skiplock.integrations.django", "shop"]
if django.VERSION >= (6,):
    OURS = {"BACKEND": "skiplock.integrations.django.Backend", "QUEUES": ["default", "billing"]}
    TASKS = {
        "default": OURS,
        "now": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
    }
globals().update(json.loads(os.environ["SETTINGS"]))
