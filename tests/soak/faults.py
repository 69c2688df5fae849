"""The faults, and the seeded plan of when each strikes. Each one undoes itself."""

import random
import signal
import threading
import time
from contextlib import ExitStack, closing, suppress

from skiplock import DatabaseError
from tests.soak.producers import DRIVER_ERRORS
from tests.soak.queues import CAPPED, SHARING
from tests.support.servers import connect

ANYWHERE = ["kill", "kill", "stop", "hurry", "freeze", "freeze", "cancel", "cancel", "pause"]
ON_LIMITERS = ["kill_slot_holder", "pause_limiter", "pause_limiter"]
ON_SERVERS = ["restart", "crash", "fill_up", "drop", "swallow", "blackout", *["lose_replies"] * 3]
BY_JOBS = ["poison", "keep_gil", "keep_gil_often", "hang"]
ON_SQLITE = ["lock_file", "lock_file", "kill", "freeze", "cancel"]
BY_DATABASE = {
    "postgresql": [*ON_SERVERS, "cut_off_capped", "fill_pooler", "fill_pooler"],
    "mysql": [*ON_SERVERS, "cut_off_capped"],
    "sqlite": ON_SQLITE,
}
# In leases: a job that would still be running when another worker rescued it.
OUTLASTS_A_RESCUE = 2.2
# Any statement, a commit on each server, an enqueue, a claim, and PostgreSQL's outcomes.
REQUESTS = [b"skiplock_", b"COMMIT\0", b"\3COMMIT", b"INSERT", b"SKIP LOCKED", b'"claim"']


def deck_for(kind):
    return [*ANYWHERE, *ON_LIMITERS, *BY_JOBS, *BY_DATABASE[kind]]


def plan(seed, deck, lease, seconds):
    """Yield (when, fault, its own generator). Dealt from a deck, so that none is left out."""
    rng = random.Random(seed)
    at = lease / 2
    while True:
        for fault in rng.sample(deck, len(deck)):
            if at >= seconds:
                return
            yield at, fault, random.Random(rng.random())
            # Often close enough to overlap, and at times far enough apart for a rescue.
            at += lease * rng.choice([0.05, 0.2, 0.4, 0.6, 1.5])


class Faults:
    def __init__(
        self,
        *,
        app,
        posts,
        producers,
        record,
        lease,
        calm,
        url=None,
        server=None,
        pooler=None,
        networks=(),
    ):
        """`networks` has one for each post, and then the producers'. Post 0 is behind `pooler`."""
        self._app = app
        self._url = url
        self._server = server
        self._pooler = pooler
        self._networks = networks
        self._posts = posts
        self._producers = producers
        self._record = record
        self._lease = lease
        self._calm = calm
        self._server_lock = threading.Lock()

    def _last(self, rng, low, high):
        self._calm.wait(rng.uniform(low, high) * self._lease)

    def _some_networks(self, rng):
        """One process is cut off, or now and then all are."""
        everyone = range(len(self._networks))
        chosen = everyone if rng.random() < 0.25 else [rng.choice(everyone)]
        posts = [post for post in self._posts if post.number in chosen]
        return [self._networks[n] for n in chosen], posts

    def _send_long(self, task, queue, number=1):
        """In a group of their own, so that the bursts do not pile up behind them."""
        seconds, group = OUTLASTS_A_RESCUE * self._lease, f"long{next(self._producers.keys)}"
        return self._producers.send_many(self._app, number, task, seconds, queue, group=group)

    def _await_start(self, key):
        """Return the post that runs this plain, limited job, or None if it does not start soon."""
        give_up = time.monotonic() + self._lease / 2
        while time.monotonic() < give_up and not self._calm.wait(0.05):
            if pid := self._record.marked_by(key):
                return next(post for post in self._posts if pid in post.pids)
        return None

    def kill(self, rng):
        if process := rng.choice(self._posts).upset("kill"):
            process.kill()

    def kill_slot_holder(self, rng):
        """Kill a worker that holds a slot of the busiest customer, which only a rescue frees."""
        queue, seconds = rng.choice(list(SHARING)), self._lease / 10
        options = {"group": "a", "priority": 2}
        key = self._producers.send(self._app, f"{queue}_plain", seconds, queue, **options)
        if (post := self._await_start(key)) and (process := post.upset("kill")):
            process.kill()

    def stop(self, rng, *, twice=False):
        post = rng.choice(self._posts)
        with post.lock:
            if process := post.upset("stop"):
                process.terminate()
                if twice:
                    self._last(rng, 0.01, 0.2)
                    process.terminate()
                post.await_stop(process)

    def hurry(self, rng):
        self.stop(rng, twice=True)

    def freeze(self, rng):
        post = rng.choice(self._posts)
        with post.lock:
            if process := post.upset("freeze"):
                process.send_signal(signal.SIGSTOP)
                self._last(rng, 1.2, 3)
                post.upset("freeze")
                process.send_signal(signal.SIGCONT)

    def poison(self, rng):
        self._producers.send(self._app, "poison")

    def keep_gil(self, rng):
        self._send_long("ordered", "ordered")
        self._producers.send(self._app, "keeps_gil", rng.uniform(1.2, 2) * self._lease)

    def keep_gil_often(self, rng):
        self._send_long("ordered", "ordered")
        number = rng.randint(15, 25)
        self._producers.send_many(self._app, number, "keeps_gil_briefly", self._lease / 10)

    def hang(self, rng):
        self._producers.send(self._app, "hangs", timeout=self._lease / 10)

    def cancel(self, rng):
        for key, job_id, queue in list(self._producers.cancellable):
            self._record.note("cancel", key)
            try:
                self._app.cancel(job_id, queue=queue)
            except DatabaseError:
                return

    def pause(self, rng):
        queue = self._app.queue(rng.choice(self._producers.queues))
        with suppress(DatabaseError):
            queue.pause()
        self._last(rng, 0.2, 1)
        for _ in range(120):
            with suppress(DatabaseError):
                return queue.resume()
            time.sleep(0.5)
        return queue.resume()

    def pause_limiter(self, rng):
        """Nothing resumes it, so a pause that does not end by itself strands jobs."""
        name, key = rng.choice([("vendor", None), ("customer", None), ("customer", "a")])
        seconds = rng.uniform(0.1, 0.4) * self._lease
        earliest_end = time.time() + seconds
        with suppress(DatabaseError):
            self._app.limiter(name).pause(seconds, key=key)
            self._record.note("limiter_paused", 0, f"{key or '*'} {earliest_end}")

    def restart(self, rng, *, crash=False):
        with self._server_lock:
            for post in self._posts:
                post.upset("outage")
            self._server.stop(crash=crash)
            self._last(rng, 0, 1.5)
            self._server.start()
            for post in self._posts:
                post.upset("outage")

    def crash(self, rng):
        self.restart(rng, crash=True)

    def fill_up(self, rng):
        # Any worker may suffer: another fault can take a connection that it cannot then replace.
        networks, posts = self._some_networks(rng)[0], self._posts
        with self._server_lock, ExitStack() as hogs:
            for post in posts:
                post.upset("full")
            # Dark meanwhile, or they would take their places straight back.
            for network in networks:
                network.blackout()
                network.drop()
            for _ in range(3):
                with suppress(*DRIVER_ERRORS):
                    while True:
                        hogs.enter_context(closing(connect(self._url)))
                time.sleep(0.05)
            for network in networks:
                network.restore()
                network.drop()
            self._last(rng, 0.3, 1.5)
            for post in posts:
                post.upset("full")

    def fill_pooler(self, rng):
        post, seconds = self._posts[0], rng.uniform(1.5, 2.5) * self._lease
        self._producers.send(self._app, "pooled", OUTLASTS_A_RESCUE * self._lease, "pooled")
        self._await_start(*self._send_long("pooled_ordered_plain", "pooled_ordered"))
        post.upset("full pooler")
        self._record.note("pooler_wait", 0, self._pooler.fill(seconds))
        post.upset("full pooler")

    def drop(self, rng):
        networks, _ = self._some_networks(rng)
        for _ in range(10):
            for network in networks:
                network.drop()
            self._last(rng, 0, 0.05)

    def swallow(self, rng):
        for network in self._some_networks(rng)[0]:
            network.swallow()

    def blackout(self, rng):
        self._black_out(*self._some_networks(rng), rng.uniform(0.3, 2))

    def cut_off_capped(self, rng):
        """Cut off a worker that runs long jobs under an order or a cap, which it must stop."""
        for queue in (each for each in self._producers.queues if each in CAPPED):
            # A second copy of one job shows only if its group is at its limit.
            self._send_long(queue, queue, 2 if queue in ("grouped", *SHARING) else 1)
        if post := self._await_start(*self._send_long("ordered_plain", "ordered")):
            self._black_out([self._networks[post.number]], [post], rng.uniform(1.5, 2))

    def _black_out(self, networks, posts, leases):
        for post in posts:
            post.upset("blackout")
        for network in networks:
            network.blackout()
        self._calm.wait(leases * self._lease)
        for network in networks:
            network.restore()
        for post in posts:
            post.upset("blackout")

    def lose_replies(self, rng):
        for _ in range(10):
            rng.choice(self._networks).lose_reply(rng.choice(REQUESTS))
            self._last(rng, 0, 0.05)

    def lock_file(self, rng):
        with suppress(*DRIVER_ERRORS), closing(connect(self._url, autocommit=True)) as hog:
            hog.execute("BEGIN IMMEDIATE")
            self._last(rng, 0.2, 1.5)
