"""The systems, each on its defaults and tuned."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

# Where each system keeps the jobs that it has not finished.
UNFINISHED = {
    "skiplock": "skiplock.job WHERE state = 'ready' OR state = 'running'",
    "pgqueuer": "pgqueuer",
    "graphile_worker": "graphile_worker._private_jobs",
    "pg_boss": "pgboss.job WHERE name = 'task' AND state < 'completed'",
    "procrastinate": "procrastinate_jobs WHERE status <> 'succeeded'",
    "awa": "awa.jobs WHERE state <> 'completed'",
    "django_tasks_db": "django_tasks_database_dbtaskresult WHERE status <> 'SUCCESSFUL'",
    "mysql_queue": "mysql_queue_jobs WHERE status <> 'completed'",
    "huey": "task",
}


@dataclass(frozen=True)
class System:
    name: str
    adapter: str
    jobs: int  # For a drain of a few seconds.
    settings: dict = field(default_factory=dict)
    unconfirmed: int = 0  # How many jobs it may delete before their handlers have run.
    measure: Callable | None = None  # In place of the scenario's.

    @property
    def unfinished(self):
        return UNFINISHED[self.adapter]

    def variant(self, label, jobs=None, **settings):
        name = f"{self.name} {label}".strip()
        return replace(self, name=name, jobs=jobs or self.jobs, settings=self.settings | settings)


skiplock = System("skiplock", "skiplock", 200_000)
pgqueuer = System("pgqueuer", "pgqueuer", 20_000)
graphile = System("graphile-worker", "graphile_worker", 10_000)
pg_boss = System("pg-boss", "pg_boss", 100)
procrastinate = System("procrastinate", "procrastinate", 2_000)
awa = System("awa-pg", "awa", 10_000)
django = System("django-tasks-db", "django_tasks_db", 1_000)
mysql_queue = System("mysql-queue", "mysql_queue", 2_000)
huey = System("huey", "huey", 6_000, unconfirmed=1)

pgqueuer_tuned = pgqueuer.variant("tuned", 60_000, pool=4, batch_size=1000)
graphile_tuned = graphile.variant(
    "tuned",
    150_000,
    concurrentJobs=24,
    maxPoolSize=25,
    localQueue={"size": 500},
    completeJobBatchDelay=0,
    failJobBatchDelay=0,
)
pg_boss_tuned = pg_boss.variant(
    "tuned", 150_000, batchSize=5000, localConcurrency=2, burstWhenBatchFull=True
)
procrastinate_tuned = procrastinate.variant("tuned", concurrency=16)
awa_tuned = awa.variant("tuned", 20_000, max_workers=1000, claim_batch_size=512)
django_tuned = django.variant("tuned", keep_connection=True, interval=0.01)
mysql_queue_tuned = mysql_queue.variant(
    "tuned", 30_000, pollingBatchSize=500, callbackBatchSize=500
)
huey_tuned = replace(huey.variant("tuned", workers=2, initial_delay=0.01), unconfirmed=2)
