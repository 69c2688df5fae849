"""The Django project of test_django.py, with the admin, the board and an app of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.integrations.test_django import Project
from tests.support.waiting import until

CONTRIB = "django.contrib"
SETTINGS = {
    "ALLOWED_HOSTS": ["127.0.0.1"],
    "CSRF_TRUSTED_ORIGINS": ["http://proxy.test"],
    "ROOT_URLCONF": "urls",
    "STATIC_URL": "/static/",
    "ASGI_APPLICATION": "servers.asgi",
    "PASSWORD_HASHERS": [f"{CONTRIB}.auth.hashers.MD5PasswordHasher"],
    "INSTALLED_APPS": [
        *(f"{CONTRIB}.{app}" for app in ("admin", "auth", "contenttypes", "sessions", "messages")),
        f"{CONTRIB}.staticfiles",
        "skiplock.integrations.django",
        "office",
    ],
    "MIDDLEWARE": [
        f"{CONTRIB}.sessions.middleware.SessionMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        f"{CONTRIB}.auth.middleware.AuthenticationMiddleware",
        f"{CONTRIB}.messages.middleware.MessageMiddleware",
    ],
    "TEMPLATES": [
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "APP_DIRS": True,
            "OPTIONS": {
                "context_processors": [
                    "django.template.context_processors.request",
                    f"{CONTRIB}.auth.context_processors.auth",
                    f"{CONTRIB}.messages.context_processors.messages",
                ]
            },
        }
    ],
}


class AdminProject(Project):
    def __init__(self, folder, kind, url):
        super().__init__(folder, kind, url)
        shutil.copytree(Path(__file__).with_name("django_admin"), self.folder, dirs_exist_ok=True)
        self.settings |= SETTINGS
        self.database["ATOMIC_REQUESTS"] = True
        if kind == "sqlite":
            self.database["TEST"] = {"NAME": str(folder / "test.db")}
        self.log = folder / "server.log"

    def set_up(self, code=""):
        """Migrate, add the superuser ann, and run `code`."""
        script = [
            "from django.core.management import call_command",
            "from django.contrib.auth.models import User",
            "from office import tasks",
            "call_command('migrate', verbosity=0)",
            "User.objects.create_superuser('ann', password='secret')",
            code,
        ]
        self.manage("shell", "-c", "\n".join(script))

    @contextmanager
    def serving(self, *arguments, **variables):
        """Run Python in a process group of its own, as a shell does."""
        variables |= {"SETTINGS": json.dumps(self.settings), "PYTHONUNBUFFERED": "1"}
        with self.log.open("w") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.folder,
                env=os.environ | {"DJANGO_SETTINGS_MODULE": "settings"} | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(self.log.read_text())

    def wait_for_log(self, text, times=1):
        until(lambda: self.log.read_text().count(text) >= times, timeout=60)


@pytest.fixture
def site(kind, url, tmp_path):
    if kind == "mysql" and not find_spec("MySQLdb"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Django needs mysqlclient.")
    return AdminProject(tmp_path, kind, url)
