"""Settings for development."""

from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent.parent

SECRET_KEY = "not-secret"
DEBUG = True
ROOT_URLCONF = "config.urls"
TIME_ZONE = "UTC"
STATIC_URL = "static/"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "skiplock.integrations.django",
    "club",
]

# `manage.py runserver` also runs a worker. In production, run `manage.py skiplock worker`.
SKIPLOCK = {"RUNSERVER_WORKER": True}

TASKS = {
    "default": {"BACKEND": "skiplock.integrations.django.Backend", "QUEUES": ["default", "email"]}
}

# Jobs are kept here too. PostgreSQL and MySQL need nothing but their usual entry.
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "club.db",
        # So that atomic() waits for a worker's write, and does not fail at once.
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
        # The board has connections of its own, so its test needs a file.
        "TEST": {"NAME": BASE_DIR / "test_club.db"},
    }
}

MAILERS = {"default": {"BACKEND": "django.core.mail.backends.console.EmailBackend"}}

# The rest is what Django's admin needs.
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
