"""Workers and producers at work on one database, until they are told to drain for the audit."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from time import monotonic

from skiplock import DatabaseError, ScheduleNotFound
from skiplock.worker.settings import Settings
from tests.soak import tables
from tests.soak.audit import Audit
from tests.soak.durable.callers import Caller
from tests.soak.launchers import Launcher
from tests.soak.producers import DRIVER_ERRORS, Producers
from tests.soak.record import Record
from tests.soak.workers import Post
from tests.support.servers import execute

# In leases. A job that kills its worker needs seven rescues, each after up to two leases.
LONGEST_DRAIN = 20
# For each caller of durable functions.
WATCHERS = 3


class Load(ExitStack):
    """Enter servers and networks on it, so that they go before its producers are waited for."""

    def __init__(self, folder, lease=None, pgmq_queues=()):
        super().__init__()
        self.folder = folder
        self.lease = lease or Settings().lease
        self.record = Record(folder / "record")
        self.calm = threading.Event()
        self.producers = Producers(self.record, self.lease, self.calm, pgmq_queues)
        self.posts = []
        self._pgmq_queues = pgmq_queues
        # Futures that must have ended, and ended well, before the audit.
        self.threads = []
        self._options = [f"--lease={lease}"] if lease else []
        self._producing = self.enter_context(ThreadPoolExecutor(32))

    def create_tables(self, url):
        """The drain and the audit use this URL too."""
        self.url = url
        self.app = self.enter_context(closing(self.producers.open_app(url)))
        self.app.migrate()
        execute(url, "CREATE TABLE ledger (entry integer)")  # No key, so that doubles show.

    def add_worker(self, url, *options, **where):
        options = [*self._options, *options]
        post = Post(len(self.posts), url, options, self.record, self._pgmq_queues, **where)
        self.posts.append(self.enter_context(closing(post)))

    def produce(self, seed, jobs, workflows):
        """Start a producer for each URL. Every second one of `jobs` enqueues in transactions.

        Each URL of `workflows` also gets a caller of durable functions.
        """
        self.callback(self.calm.set)
        for n, url in enumerate(jobs):
            rng = random.Random(f"{seed} {n}")
            self.start_thread(self.producers.run, n, url, rng, borrows=n % 2)
        for n, url in enumerate(workflows):
            rng = random.Random(f"{seed} workflows {n}")
            launcher = Launcher(url, rng, self.producers.keys, self.record, self.lease, self.calm)
            self.start_thread(launcher.run)
            self.start_thread(self._call_functions, url, random.Random(f"{seed} durable {n}"))

    def _call_functions(self, url, rng):
        caller = Caller(url, rng, self.producers.keys, self.record, self.calm)
        with closing(caller), ThreadPoolExecutor(WATCHERS) as threads:
            watchers = [threads.submit(caller.watch) for _ in range(WATCHERS)]
            try:
                caller.run()
            finally:
                self.calm.set()  # If the caller broke, its watchers must end for that to show.
        for watcher in watchers:
            watcher.result()

    def start_thread(self, function, *args, **kwargs):
        """The function must return once `calm` is set."""
        self.threads.append(self._producing.submit(function, *args, **kwargs))

    def tend(self, until):
        while monotonic() < until:
            self._tend_once()
            time.sleep(0.05)

    def _tend_once(self):
        for post in self.posts:
            post.keep_filled()
        for thread in [thread for thread in self.threads if thread.done()]:
            self.threads.remove(thread)
            thread.result()  # A producer or a fault that broke must not pass for a clean run.

    def drain_and_audit(self):
        self.calm.set()
        began, last_tick = monotonic(), int(time.time())
        self.record.note("last_tick", last_tick)
        give_up = began + 60 + LONGEST_DRAIN * self.lease
        while monotonic() < give_up and not (self._end_ticks(last_tick) and self._drained()):
            self.tend(monotonic() + 0.5)
        print(f"Waited {monotonic() - began:.0f} s for the fleet to drain.\n", flush=True)
        if self.threads:
            raise TimeoutError("A producer or a fault never returned.")
        # Killed, because a graceful stop would write the outcomes that a stuck worker sits on.
        for post in self.posts:
            post.close()
        return Audit(self.url, self.folder, self.lease, self._pgmq_queues)

    def _end_ticks(self, last_tick):
        """Pause the schedule once it has caught up, and return whether it has."""
        with suppress(DatabaseError, ScheduleNotFound):
            fired = self.app.schedules.get("tick").last_tick
            if fired and fired.timestamp() >= last_tick:
                self.app.schedules.pause("tick")
                return True
        return False

    def _drained(self):
        with suppress(*DRIVER_ERRORS):
            return not self.threads and not tables.has_work_left(self.url, self._pgmq_queues)
        return False
