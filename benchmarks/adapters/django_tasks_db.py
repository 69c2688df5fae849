"""django-tasks-db on PostgreSQL, without the lines that it would log for each job."""

import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction
from psycopg.conninfo import conninfo_to_dict


class Adapter:
    def __init__(self, url, seen, *, keep_connection=False, **worker):
        options = conninfo_to_dict(url)
        database = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": options.pop("dbname"),
            "OPTIONS": options,
            "CONN_MAX_AGE": None if keep_connection else 0,
        }
        settings.configure(
            DATABASES={"default": database},
            INSTALLED_APPS=["django_tasks", "django_tasks_db"],
            TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
        )
        django.setup()
        import django_tasks

        # The worker imports a task by its name, but one cannot be made before `setup`.
        global task

        @django_tasks.task
        def task(text):
            seen(text)

        self.enqueue, self.aenqueue, self.worker = task.enqueue, task.aenqueue, worker

    def install(self):
        call_command("migrate", verbosity=0)

    def enqueue_many(self, texts):
        with transaction.atomic():
            for text in texts:
                self.enqueue(text)

    def work(self):
        call_command("db_worker", verbosity=0, startup_delay=False, **self.worker)
