"""What every cluster run does: load, one fault, a drain, and the soak's audit with more checks."""

import random
import time
from time import monotonic

from tests.soak.load import Load
from tests.support.servers import execute

LEASE = 5
WORKERS = 3


class Run(Load):
    """A subclass has a `title`, and gives `set_up` and `strike`."""

    def __init__(self, folder, seed):
        super().__init__(folder, LEASE)
        self.seed = seed
        self.rng = random.Random(seed)
        # TCP notices a lost host in one way with a reply under way, and in another without.
        self.payment_task = "ledger_in_statement" if seed % 2 else "ledger_idle"
        self._failures = []

    def set_up(self):
        """Start the servers, the workers and the producers."""
        raise NotImplementedError

    def strike(self, post):
        """Do the harm while this post's worker is inside a payment, and return once it is over."""
        raise NotImplementedError

    def run(self, seconds):
        """Return the checks that failed."""
        with self:
            self.set_up()
            began = monotonic()
            self.tend(began + seconds * self.rng.uniform(0.2, 0.3))
            post = self._start_payment()
            self.record.note("fault", 0, self.title)
            struck_at = time.time()
            self.strike(post)
            over_at = time.time()
            self.tend(max(began + seconds, monotonic() + 3 * LEASE))
            audit = self.drain_and_audit()
            print(audit.report(), end="\n\n")
            self._judge(audit, post, struck_at, over_at)
        return self._failures

    def create_tables(self, url):
        super().create_tables(url)
        execute(url, "CREATE TABLE account (id integer PRIMARY KEY, paid integer)")
        execute(url, "INSERT INTO account VALUES (1, 0)")

    def add_worker(self, url, **where):
        super().add_worker(url, app="tests.cluster.app", **where)

    def check(self, name, found, holds):
        print(f"{'ok    ' if holds else 'FAILED'}  {name}: {found}", flush=True)
        if not holds:
            self._failures.append(name)

    def wait_for(self, condition, seconds):
        """Tend the load until the condition holds, and return whether it came to."""
        give_up = monotonic() + seconds
        while not (held := condition()) and monotonic() < give_up:
            self.tend(monotonic() + 0.1)
        return held

    def paid(self):
        return execute(self.url, "SELECT paid FROM account")[0][0]

    def payment_events(self, name):
        return [e for e in self.record.events() if (e.name, e.key) == (name, self._payment)]

    def _start_payment(self):
        self._payment = key = self.producers.send(self.app, self.payment_task, seconds=LEASE / 2)
        if not self.wait_for(lambda: self.record.is_marked(key), 30):
            raise TimeoutError("No worker started the payment.")
        return next(
            post for post in self.posts if self.payment_events("start")[-1].pid in post.pids
        )

    def _judge(self, audit, struck, struck_at, over_at):
        stories = audit.stories.values()
        failures = audit.failures()
        self.check("violations", ", ".join(failures) or 0, not failures)
        self.check("jobs rescued", rescued := audit.logs.rescued(), rescued)
        starts, paid = len(self.payment_events("start")), self.paid()
        self.check("the payment", f"{starts} starts, paid {paid}", starts > 1 and paid == 1)
        ends = [story.named("end")[-1:] for story in stories if story.completed]
        for post in self.posts:
            times = [end.at for each in ends for end in each if end.pid in post.pids]
            before, after = sum(at < struck_at for at in times), sum(at > over_at for at in times)
            name = f"jobs of worker {post.number}{' (struck)' * (post is struck)}"
            self.check(name, f"{before} before the fault, {after} after it", before and after)
        served = sum(at > over_at for at in self.producers.served_at.values())
        self.check("producers served after the fault", served, served == self._producer_count)

    def produce(self, jobs, workflows):
        self._producer_count = len(jobs)
        super().produce(self.seed, jobs, workflows)
