"""Running a test of the worker again, with its queues on pgmq."""

import os

from skiplock import Skiplock

VARIABLE = "PGMQ_QUEUES"


class OnPgmq(str):
    """A `kind` that is PostgreSQL, where `queues` are pgmq's."""

    def __new__(cls, queues):
        kind = super().__new__(cls, "postgresql")
        kind.queues = queues
        return kind


class PgmqApp(Skiplock):
    """A test may give its queues options later, and need not know of their source."""

    def __init__(self, *args, queues, **options):
        super().__init__(*args, **options)
        self.queues = queues
        for name in queues:
            super().queue(name, source="pgmq")
            del self._database.declared[name]

    def queue(self, name, **options):
        source = {"source": "pgmq"} if options and name in self.queues else {}
        return super().queue(name, **source, **options)


def app_for(kind, *args, **options):
    if isinstance(kind, OnPgmq):
        return PgmqApp(*args, queues=kind.queues, **options)
    return Skiplock(*args, **options)


def app_of_process():
    queues = os.environ.get(VARIABLE, "").split()
    return app_for(queues and OnPgmq(queues))
