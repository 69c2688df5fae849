"""Skiplock's speed targets, and whether a run met them."""

from typing import NamedTuple

from benchmarks.results import is_ours, medians, number
from benchmarks.scenarios import DATABASES, SCENARIOS


class Target(NamedTuple):
    work: str
    scenario: str
    goal: float
    system: str = "skiplock"
    # A peer, in its best form; "" for the best of all peers; None for the figure itself.
    against: str | None = None
    figure: str = "rate"
    unit: str = "x"

    def judge(self, record):
        """Return a row of the table, or None if the run lacked one of the two sides."""
        figures = medians(record, self.figure)
        if (value := figures.get(self.system)) is None:
            return None
        more_is_better, rival = self.figure == "rate", ""
        if self.against is not None:
            rivals = [name for name in figures if self._is_rival(name)]
            if not rivals:
                return None
            rival = (max if more_is_better else min)(rivals, key=figures.get)
            value *= (100 if self.unit == "%" else 1) / figures[rival]
        met = value >= self.goal if more_is_better else value <= self.goal
        goal = f"{'at least' if more_is_better else 'at most'} {self.goal:g}{self.unit}"
        return [self.work, rival, number(value) + self.unit, goal, "met" if met else "short"]

    def _is_rival(self, name):
        if is_ours(self.against):
            return name == self.against
        return name.startswith(self.against) and not is_ours(name)


_CONDITIONS = next(each for each in SCENARIOS if each.name == "production").systems[1:]

TARGETS = [
    Target("PostgreSQL drain, async task", "drain-tuned", 3, against="pgqueuer"),
    Target("PostgreSQL drain, async task", "drain-tuned", 1.3, against="graphile"),
    Target("PostgreSQL drain, history off", "drain-tuned", 2, "skiplock history off", "graphile"),
    Target(
        "PostgreSQL drain, batch handler", "drain-tuned", 2, "skiplock batch handler", "pg-boss"
    ),
    Target("PostgreSQL drain, plain def", "drain-tuned", 1.5, "skiplock plain def", "pgqueuer"),
    Target("MySQL/MariaDB drain", "drain-mysql", 2, against="mysql-queue"),
    Target("SQLite drain", "drain-sqlite", 8, against="huey"),
    *(
        Target(f"The typical job, {sample}", f"typical-{sample.replace(' ', '-')}", 2, against="")
        for sample in ("order", "large order", "invoice")
    ),
    *(
        Target(f"prepare, {sample}", "prepare", 50, name, f"{name}, Pydantic alone", unit="%")
        for sample in ("order", "large order", "invoice")
        for name in [f"skiplock {sample}"]
    ),
    *(
        Target(f"{name}, {work}", f"work-{kind}", goal, f"skiplock {entry}", "skiplock", unit="%")
        for work, goal, entry in [
            ("a Pydantic result", 40, "model result"),
            ("a job that logs a line", 65, "log line"),
            ("a job with one attempt", 30, "one attempt"),
            ("a job that fails", 20, "failing"),
        ]
        for kind, name in DATABASES.items()
    ),
    *(
        Target(work, f"transaction-{kind}", goal, ours, f"{ours}, no queue", unit="%")
        for kind, library, goal in [
            ("postgresql", "SQLAlchemy", 70),
            ("postgresql", "asyncpg", 70),
            ("mysql", "SQLAlchemy", 60),
            ("sqlite", "SQLAlchemy", 60),
        ]
        for work, ours in [(f"{DATABASES[kind]}, a Transaction, {library}", f"skiplock {library}")]
    ),
    *(
        Target(f"{name}, a result's delay, p99", f"result-{kind}", goal, figure="p99", unit=" ms")
        for kind, name in DATABASES.items()
        for goal in [20 if kind == "postgresql" else 100]
    ),
    Target("Handlers that wait 10 ms", "slow-handlers", 1, "skiplock concurrency 1000", "graphile"),
    Target("Eight worker processes", "workers", 90, "skiplock 8 workers", "skiplock", unit="%"),
    Target("Django backend drain", "drain-django", 20, "skiplock django.tasks", "django-tasks-db"),
    Target("pgmq drain, deleting", "drain-pgmq", 1, "skiplock deleting", "pgmq loop deleting"),
    Target("Enqueue, one at a time", "enqueue-single", 1.7, against=""),
    Target("aenqueue under uvloop", "enqueue-single", 2, "skiplock async, uvloop", "pgqueuer"),
    Target("Enqueue, 50 concurrent tasks", "enqueue-concurrent", 10, against=""),
    Target("Enqueue, bulk", "enqueue-bulk", 2, against=""),
    *(
        Target(work, f"pickup-postgresql-{rate}", goal, against="graphile", figure=figure)
        for rate in (1, 50, 500)
        for figure, goal in [("p50", 0.7), ("p99", 1)]
        for work in [f"PostgreSQL pick-up at {rate} a second, {figure}"]
    ),
    *(
        Target(work, f"pickup-mysql-{rate}", 8, figure="p50", unit=" ms")
        for rate in (1, 50, 500)
        for work in [f"MySQL/MariaDB pick-up at {rate} a second, p50"]
    ),
    Target("SQLite pick-up, p50", "pickup-sqlite", 10, figure="p50", unit=" ms"),
    *(
        Target(work, "memory", goal, f"skiplock {entry}", figure=figure, unit=" MB")
        for work, goal, entry, figure in [
            ("Peak memory, a million jobs", 80, "1M jobs", "peak_mb"),
            ("Memory growth, a million jobs", 5, "1M jobs", "growth_mb"),
            ("Peak memory, 1 MB payloads", 80, "1 MB payloads", "peak_mb"),
        ]
    ),
    *(
        Target(f"{name} idle CPU, 50 queues", f"idle-{kind}", 1, figure="cpu", unit="%")
        for kind, name in DATABASES.items()
    ),
    *(
        Target(work, "production", 80, entry.name, "skiplock", unit="%")
        for entry in _CONDITIONS
        for work in [entry.name.replace("skiplock", "Drain with")]
    ),
    *(
        Target(f"{name} drain {work}", f"limits-{kind}", goal, f"skiplock {entry}", rival, unit="%")
        for work, goal, entry, rival in [
            ("with a unique key on every job", 50, "unique keys", "skiplock"),
            ("with a cap on 10,000 groups", 25, "group cap", "skiplock"),
            ("beside 500,000 blocked jobs", 80, "beside a full group", "skiplock group cap"),
        ]
        for kind, name in DATABASES.items()
    ),
    *(
        Target(f"{name}, {work}", f"uneven-{kind}", goal, f"skiplock {work}", "skiplock", unit="%")
        for work, goal in [
            *(
                (limit, 40)
                for limit in ("queue rate", "group cap", "group rate", "fair", "ordered")
            ),
            ("two limiters", 30),
            ("beside a limiter's full slots", 80),
            ("beside a limiter's used rate", 80),
        ]
        for kind, name in DATABASES.items()
    ),
    *(
        Target(work, "workflows-postgresql", goal, "skiplock fan of 100,000", rival, unit="%")
        for work, goal, rival in [
            ("Fan-out and fan-in of 100,000", 33.4, "skiplock"),
            ("The same, for each step", 80, "skiplock fan of 10,000"),
        ]
    ),
    Target(
        "A step of a chain of 1,000",
        "workflows-postgresql",
        3,
        "skiplock chain of 1,000",
        figure="step_ms",
        unit=" ms",
    ),
    Target("Durable functions of ten steps", "steps-postgresql", 10, against="absurd"),
    *(
        Target(work, f"parked-{kind}", 80, "skiplock beside parked", "skiplock", unit="%")
        for kind, name in DATABASES.items()
        for work in [f"{name}, beside 100,000 parked functions"]
    ),
    *(
        Target(f"{name} board, slowest page", f"board-{kind}", 300, figure="slowest_ms", unit=" ms")
        for kind, name in DATABASES.items()
    ),
    *(
        Target(work, f"notify-{members}", 80, against="skiplock notify off", unit="%")
        for members in ("threads", "processes")
        for work in [f"Enqueue with notifications, 64 {members}"]
    ),
]
