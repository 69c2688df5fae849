"""What is run: each scenario is one measure, applied to several systems in turn."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import systems as s
from benchmarks.measures import production
from benchmarks.measures.board import board
from benchmarks.measures.distance import distant_drain
from benchmarks.measures.drain import drain
from benchmarks.measures.durable import drain_beside_parked, replay, step_drain
from benchmarks.measures.enqueue import crowd, enqueue
from benchmarks.measures.footprint import idle, memory
from benchmarks.measures.latency import pickup, result_lateness, steady
from benchmarks.measures.limits import limited_drain
from benchmarks.measures.work import calls, transaction_drain, without_queue
from benchmarks.measures.workflows import timed_drain, workflow_drain
from skiplock import Rate


@dataclass(frozen=True)
class Scenario:
    name: str
    group: str
    title: str
    measure: Callable
    systems: list[s.System]
    database: str = "postgresql"
    rounds: int = 1


def entry(label, measure, jobs=None, **settings):
    """Skiplock, in a scenario whose entries are each measured in their own way."""
    return replace(s.skiplock.variant(label, jobs, **settings), measure=measure)


def workflow(label, shape, steps):
    return s.System(f"skiplock {label}", "skiplock_workflow", steps, {"shape": shape})


def brief(*systems):
    """Slow systems, whose rate is clear after two seconds."""
    return [replace(system, measure=partial(drain, cap=2)) for system in systems]


def limit_entries(jobs):
    def limited(label, groups=10_000, together=1, **limits):
        return s.skiplock.variant(label, jobs, groups=groups, together=together, limits=limits)

    saturated = partial(limited_drain, saturated=500_000)
    return [
        s.skiplock.variant("", jobs),
        s.skiplock.variant("unique keys", jobs, unique=True),
        limited("queue cap", groups=0, concurrency=5000),
        limited("queue rate", groups=0, rate=(1_000_000, 1)),
        limited("group cap", group_concurrency=2),
        replace(limited("beside a full group", group_concurrency=2), measure=saturated),
        limited("group cap, tens together", together=10, group_concurrency=2),
        limited("group rate", group_rate=(100, 1)),
        limited("ordered", ordered=True),
        limited("fair", fair=True),
    ]


def limiter_entries(jobs):
    def uneven(label, limiters=None, **limits):
        return s.skiplock.variant(
            label, jobs, groups=1500, uneven=True, limits=limits, limiters=limiters
        )

    def beside(label, **limits):
        return entry(label, partial(limited_drain, waiting=500_000, **limits), jobs)

    return [
        s.skiplock.variant("", jobs),
        uneven("queue rate", rate=(1_000_000, 1)),
        uneven("group cap", group_concurrency=2),
        uneven("group rate", group_rate=(10_000, 1)),
        uneven("fair", fair=True),
        uneven("ordered", ordered=True),
        uneven("two limiters", limiters=2),
        beside("beside a limiter's full slots", concurrency=20),
        beside("beside a limiter's used rate", rate=Rate(20, per=3600)),
    ]


def work(label, jobs, **settings):
    return s.System(f"skiplock {label}", "skiplock_work", jobs, settings)


def work_entries(jobs):
    return [
        s.skiplock.variant("", jobs),
        work("model result", jobs // 3, work="result"),
        work("log line", jobs // 2, work="log"),
        work("one attempt", jobs // 5, work="once"),
        work("failing", jobs // 5, work="fail"),
        work("typical", jobs // 3, work="typical"),
        work("typical, plain def", jobs // 3, work="typical_def"),
    ]


def transaction_entries(*libraries):
    return [
        s.System(f"skiplock {name}", "skiplock_transaction", 5000, settings, measure=measure)
        for library in libraries
        for settings in [{"library": library}]
        for name, measure in [(library, transaction_drain), (f"{library}, no queue", without_queue)]
    ]


DATABASES = {"postgresql": "PostgreSQL", "mysql": "MySQL/MariaDB", "sqlite": "SQLite"}
# Tuning is for workers. Only pgqueuer's pool bears on enqueuing, and only with concurrent tasks.
PRODUCERS = [s.skiplock, s.pgqueuer, s.graphile, s.pg_boss, s.procrastinate, s.awa]
ARCHIVING = {"source": "pgmq"}
DELETING = ARCHIVING | {"retention": 0}

SCENARIOS = [
    Scenario(
        "drain-tuned",
        "drain",
        "PostgreSQL drain: Skiplock on its defaults, peers tuned",
        drain,
        [
            s.skiplock,
            s.skiplock.variant("history off", task={"retention": 0}),
            s.skiplock.variant("batch handler", handler="batch"),
            s.skiplock.variant("plain def", 100_000, handler="def"),
            s.graphile_tuned,
            s.pg_boss_tuned,
            s.pgqueuer_tuned,
            *brief(s.awa_tuned, s.procrastinate_tuned, s.django_tuned),
        ],
        rounds=3,
    ),
    Scenario(
        "drain-defaults",
        "defaults",
        "PostgreSQL drain: everyone on default settings",
        drain,
        [
            s.skiplock,
            *brief(s.pgqueuer, s.awa, s.graphile, s.procrastinate, s.django),
            # It takes one job every two seconds, so this is three jobs' worth of time.
            replace(s.pg_boss, measure=partial(drain, cap=5.8)),
        ],
    ),
    Scenario(
        "drain-mysql",
        "mysql",
        "MySQL/MariaDB drain",
        drain,
        [s.skiplock.variant("", 50_000), s.mysql_queue_tuned, *brief(s.mysql_queue)],
        database="mysql",
        rounds=3,
    ),
    Scenario(
        "drain-sqlite",
        "sqlite",
        "SQLite drain",
        drain,
        [s.skiplock.variant("", 100_000), *brief(s.huey)],
        database="sqlite",
        rounds=3,
    ),
    *(
        Scenario(
            f"typical-{sample.replace(' ', '-')}",
            "work",
            f"PostgreSQL drain of the typical job, with {title}",
            drain,
            [
                replace(work("", jobs, work="typical", sample=sample), name="skiplock"),
                s.pgqueuer_tuned.variant("", jobs // 2, sample=sample),
            ],
            rounds=3,
        )
        for sample, title, jobs in [
            ("order", "an order of 3 lines", 80_000),
            ("large order", "an order of 50 lines", 20_000),
            ("invoice", "an invoice", 80_000),
        ]
    ),
    *(
        Scenario(
            f"work-{kind}",
            "work",
            f"{name} drain of jobs that do something",
            drain,
            work_entries(60_000 if kind == "mysql" else 150_000),
            database=kind,
            rounds=3,
        )
        for kind, name in DATABASES.items()
    ),
    *(
        Scenario(
            f"transaction-{kind}",
            "work",
            f"{name} drain of jobs that make one INSERT in a Transaction",
            transaction_drain,
            transaction_entries("SQLAlchemy", *["asyncpg"] * (kind == "postgresql")),
            database=kind,
            rounds=3,
        )
        for kind, name in DATABASES.items()
    ),
    Scenario(
        "prepare",
        "work",
        "Calls of prepare, and of Pydantic's own dump, validate and compare",
        calls,
        [
            replace(work(label, 0, work="typical", sample=sample), measure=partial(calls, method=m))
            for sample in ("order", "large order", "invoice")
            for label, m in [(sample, "prepare"), (f"{sample}, Pydantic alone", "round_trip")]
        ],
        database="sqlite",
        rounds=3,
    ),
    *(
        Scenario(
            f"result-{kind}",
            "work",
            f"{name} wait for a result, after its job has ended",
            result_lateness,
            [s.System("skiplock", "skiplock_result", 0)],
            database=kind,
        )
        for kind, name in DATABASES.items()
    ),
    Scenario(
        "drain-django",
        "django",
        "PostgreSQL drain in a Django project",
        drain,
        [
            s.skiplock_django,
            s.skiplock_django.variant("async", handler="async"),
            s.skiplock_django.variant("with signal receivers", receivers=True),
            replace(s.skiplock_django, name="skiplock").variant("typed task", 100_000, typed=True),
            *brief(s.django_tuned, s.django),
        ],
        rounds=3,
    ),
    Scenario(
        "drain-pgmq",
        "pgmq",
        "Drain of a pgmq queue",
        drain,
        [
            s.skiplock.variant("deleting", queue=DELETING),
            s.pgmq_loop.variant("deleting"),
            s.skiplock.variant("archiving", queue=ARCHIVING),
            s.pgmq_loop.variant("archiving", archive=True),
            s.skiplock.variant("batch handler, deleting", handler="batch", queue=DELETING),
        ],
        rounds=5,
    ),
    *(
        Scenario(
            f"enqueue-pgmq-{name}",
            "pgmq",
            f"Enqueue on a pgmq queue, {title}",
            partial(enqueue, **how),
            [s.skiplock.variant("", queue=ARCHIVING), replace(s.pgmq_loop, name="pgmq client")],
            rounds=2,
        )
        for name, title, how in [
            ("single", "one at a time", {}),
            ("bulk", "5,000 a call", {"batch": 5000}),
        ]
    ),
    Scenario(
        "enqueue-single",
        "enqueue",
        "PostgreSQL enqueue, one at a time",
        enqueue,
        [
            *PRODUCERS,
            s.skiplock.variant("async", blocking=False),
            s.skiplock.variant("async, uvloop", blocking=False, uvloop=True),
            s.django,
        ],
        rounds=2,
    ),
    Scenario(
        "enqueue-concurrent",
        "enqueue",
        "PostgreSQL enqueue, 50 concurrent tasks",
        partial(enqueue, tasks=50),
        [*PRODUCERS, s.pgqueuer_tuned, s.django],
        rounds=2,
    ),
    Scenario(
        "enqueue-bulk",
        "enqueue",
        "PostgreSQL enqueue, 5,000 a call",
        partial(enqueue, batch=5000),
        PRODUCERS,
        rounds=2,
    ),
    *(
        Scenario(
            f"pickup-{kind}",
            "pickup",
            f"{DATABASES[kind]} idle pick-up, across processes",
            pickup,
            [s.skiplock, *peers],
            database=kind,
        )
        for kind, peers in {
            "postgresql": [
                s.pgqueuer,
                s.pgqueuer_tuned,
                s.graphile,
                s.graphile_tuned,
                s.pg_boss_tuned.variant("with notify", notify=True),
                s.procrastinate,
                s.awa,
                s.django_tuned,
            ],
            "mysql": [s.mysql_queue, s.mysql_queue_tuned],
            "sqlite": [s.huey, s.huey_tuned],
        }.items()
    ),
    *(
        Scenario(
            f"pickup-{kind}-{rate}",
            "pickup",
            f"{DATABASES[kind]} pick-up at {rate} a second",
            partial(pickup, rate=rate, seconds=seconds),
            [s.skiplock, *peers],
            database=kind,
        )
        for kind, peers in {
            "postgresql": [s.graphile, s.graphile_tuned],
            "mysql": [s.mysql_queue_tuned],
            "sqlite": [],
        }.items()
        for rate, seconds in [(1, 30), (50, 10), (500, 6)]
    ),
    Scenario(
        "production",
        "production",
        "PostgreSQL drain under production's conditions",
        drain,
        [
            s.skiplock,
            entry("old snapshot", production.old_snapshot, 500_000),
            entry("2M backlog", partial(production.backlog, rows=2_000_000)),
            entry("2M future jobs", partial(production.future_jobs, rows=2_000_000)),
            entry("5M history", partial(production.long_history, rows=5_000_000)),
            entry("empty statistics", production.empty_statistics),
            s.skiplock.variant("10 priorities", priorities=10),
            s.skiplock.variant("50 queues", queues=50),
        ],
    ),
    *(
        Scenario(
            f"limits-{kind}",
            "limits",
            f"{name} drain under limits",
            limited_drain,
            limit_entries(50_000 if kind == "mysql" else 100_000),
            database=kind,
            rounds=3,
        )
        for kind, name in DATABASES.items()
    ),
    *(
        Scenario(
            f"uneven-{kind}",
            "limits",
            f"{name} drain of 1,500 uneven groups, and beside 500,000 jobs that wait",
            limited_drain,
            limiter_entries(50_000 if kind == "mysql" else 100_000),
            database=kind,
            rounds=3,
        )
        for kind, name in DATABASES.items()
    ),
    *(
        Scenario(
            f"workflows-{kind}",
            "workflows",
            f"{name} workflows",
            workflow_drain,
            [
                entry("", timed_drain, 50_000 if kind == "mysql" else 200_000),
                workflow("fan of 10,000", "fan", 10_002),
                workflow("fan of 100,000", "fan", 100_002),
                workflow("chain of 1,000", "chain", 1_000),
                workflow("5,000 chains of 2", "pairs", 10_000),
            ],
            database=kind,
            rounds=3,
        )
        for kind, name in DATABASES.items()
    ),
    *(
        Scenario(
            f"steps-{kind}",
            "durable",
            f"{name} durable functions of ten steps",
            step_drain,
            [
                s.skiplock_durable,
                s.skiplock_durable.variant("320 slots", concurrency=320),
                s.skiplock_durable.variant("plain def", 5_000, handler="def"),
                s.skiplock_durable.variant("Pydantic models", 5_000, typed=True),
                *[s.absurd, s.absurd_tuned] * (kind == "postgresql"),
            ],
            database=kind,
            rounds=3,
        )
        for kind, name in DATABASES.items()
    ),
    *(
        Scenario(
            f"replay-{kind}",
            "durable",
            f"{name} replay of one durable function",
            replay,
            [s.skiplock.variant(f"{steps:,} steps", steps) for steps in (100, 1_000, 10_000)],
            database=kind,
        )
        for kind, name in DATABASES.items()
    ),
    *(
        Scenario(
            f"parked-{kind}",
            "durable",
            f"{name} drain beside 100,000 parked functions",
            drain,
            [plain, replace(plain.variant("beside parked"), measure=beside_parked)],
            database=kind,
            rounds=3,
        )
        for kind, name in DATABASES.items()
        for plain in [s.skiplock_durable.variant("", 100_000, steps=0)]
        for beside_parked in [partial(drain_beside_parked, parked=100_000)]
    ),
    *(
        Scenario(
            f"board-{kind}",
            "board",
            f"{name} board with 5 million jobs",
            board,
            [s.skiplock],
            database=kind,
        )
        for kind, name in DATABASES.items()
    ),
    Scenario(
        "memory",
        "footprint",
        "Worker memory during a PostgreSQL drain",
        memory,
        [
            s.skiplock.variant("1M jobs", 1_000_000),
            entry("1 MB payloads", partial(memory, payload=1_000_000), 500),
        ],
    ),
    *(
        Scenario(
            f"idle-{kind}",
            "footprint",
            f"{name} idle worker with 50 queues",
            idle,
            [s.skiplock.variant("", queues=50)],
            database=kind,
        )
        for kind, name in DATABASES.items()
    ),
    Scenario(
        "workers",
        "reports",
        "PostgreSQL drain by several worker processes",
        drain,
        [s.skiplock, *(entry(f"{n} workers", partial(drain, workers=n)) for n in (4, 8))],
        rounds=3,
    ),
    Scenario(
        "slow-handlers",
        "reports",
        "PostgreSQL drain, handlers that wait 10 ms",
        partial(drain, cap=2),
        [
            s.skiplock.variant("", 10_000, sleep=0.01),
            s.skiplock.variant("plain def", 10_000, sleep=0.01, handler="def"),
            s.skiplock.variant(
                "concurrency 1000", 100_000, sleep=0.01, worker={"concurrency": 1000}
            ),
            s.pgqueuer_tuned.variant("", 50_000, sleep=0.01),
            s.graphile_tuned.variant("concurrency 1000", 100_000, sleep=0.01, concurrentJobs=1000),
        ],
        rounds=3,
    ),
    Scenario(
        "distance",
        "reports",
        "PostgreSQL drain through a proxy that adds 1 ms each way",
        partial(distant_drain, cap=3),
        [
            s.skiplock,
            s.graphile_tuned.variant("", 100_000),
            s.pg_boss_tuned.variant("", 100_000),
            s.pgqueuer_tuned,
            s.pgqueuer,
        ],
    ),
    *(
        Scenario(
            f"notify-{members}",
            "notify",
            f"PostgreSQL enqueue from 64 {members}, each with a connection",
            partial(crowd, processes=members == "processes"),
            [s.skiplock, s.skiplock.variant("notify off", app={"notify": False})],
            rounds=2,
        )
        for members in ("threads", "processes")
    ),
    Scenario(
        "steady",
        "steady",
        "PostgreSQL steady flow: two producers, two workers, history kept for 30 s",
        steady,
        [s.skiplock.variant("", task={"retention": 30})],
    ),
]
