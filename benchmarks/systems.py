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
    "django_tasks_db": "django_tasks_database_dbtaskresult WHERE status <> 'SUCCESSFUL'",
    "mysql_queue": "mysql_queue_jobs WHERE status <> 'completed'",
    "huey": "task",
    "absurd": "absurd.t_default WHERE state <> 'completed'",
    "pgmq_loop": "pgmq.q_queue0",
}
UNFINISHED["skiplock_workflow"] = "skiplock.job"
for adapter in ("skiplock_django", "skiplock_work", "skiplock_transaction", "skiplock_durable"):
    UNFINISHED[adapter] = UNFINISHED["skiplock"]
# awa's view of its jobs takes seconds to count. It appends entries and their endings, and drops
# the two together.
AWA_UNFINISHED = """
    SELECT (SELECT count(*) FROM awa.ready_entries)
        - (SELECT count(*) FROM awa.done_entries WHERE state = 'completed')
        - (SELECT coalesce(sum(cardinality(job_ids)), 0) FROM awa.receipt_completion_batches)
"""


@dataclass(frozen=True)
class System:
    name: str
    adapter: str
    jobs: int  # For a drain of a few seconds.
    settings: dict = field(default_factory=dict)
    unconfirmed: int = 0  # How many jobs it may delete before their handlers have run.
    measure: Callable | None = None  # In place of the scenario's.

    @property
    def count_unfinished(self):
        if self.adapter == "awa":
            return AWA_UNFINISHED
        on_pgmq = "source" in self.settings.get("queue", ())
        return f"SELECT count(*) FROM {UNFINISHED['pgmq_loop' if on_pgmq else self.adapter]}"

    def variant(self, label, jobs=None, **settings):
        name = f"{self.name} {label}".strip()
        return replace(self, name=name, jobs=jobs or self.jobs, settings=self.settings | settings)


skiplock = System("skiplock", "skiplock", 200_000)
skiplock_django = System("skiplock django.tasks", "skiplock_django", 40_000)
pgqueuer = System("pgqueuer", "pgqueuer", 20_000)
graphile = System("graphile-worker", "graphile_worker", 10_000)
pg_boss = System("pg-boss", "pg_boss", 100)
procrastinate = System("procrastinate", "procrastinate", 2_000)
awa = System("awa-pg", "awa", 10_000)
django = System("django-tasks-db", "django_tasks_db", 1_000)
mysql_queue = System("mysql-queue", "mysql_queue", 2_000)
huey = System("huey", "huey", 6_000, unconfirmed=1)
pgmq_loop = System("pgmq loop", "pgmq_loop", 200_000)
skiplock_durable = System("skiplock", "skiplock_durable", 10_000, {"steps": 10})
absurd = System("absurd", "absurd", 1_000, {"steps": 10})

absurd_tuned = absurd.variant("tuned", 2_500, clients=16, concurrency=20)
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
procrastinate_tuned = procrastinate.variant("tuned", concurrency=100)
awa_tuned = awa.variant("tuned", 20_000, max_workers=4000, claim_batch_size=2000)
django_tuned = django.variant("tuned", keep_connection=True, interval=0.01)
mysql_queue_tuned = mysql_queue.variant(
    "tuned", 30_000, pollingBatchSize=500, callbackBatchSize=500, pollingIntervalMs=10
)
# More threads only make huey's drain slower, so there is nothing to tune but its polling.
huey_tuned = huey.variant("tuned", initial_delay=0.01, backoff=1)
