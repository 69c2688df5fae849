"""The faults, and the seeded plan of when each strikes. Each one undoes itself."""

import random
import signal
import threading
import time
from contextlib import ExitStack, closing, suppress

from skiplock import DatabaseError
from tests.soak.limits import LIMITED
from tests.soak.producers import DRIVER_ERRORS, QUEUES
from tests.support.servers import connect

ANYWHERE = ["kill", "kill", "stop", "hurry", "freeze", "freeze", "cancel", "cancel", "pause"]
ON_SERVERS = ["restart", "crash", "fill_up", "drop", "swallow", "blackout", *["lose_replies"] * 3]
ON_SQLITE = ["lock_file", "lock_file", "kill", "freeze", "cancel"]
# Any statement, a commit on each server, an enqueue, a claim, and PostgreSQL's outcomes.
REQUESTS = [b"skiplock_", b"COMMIT\0", b"\3COMMIT", b"INSERT", b"SKIP LOCKED", b'"claim"']


def plan(seed, kind, lease, seconds):
    """Yield (when, fault, its own generator). Dealt from a deck, so that none is left out."""
    rng = random.Random(seed)
    deck = [*ANYWHERE, *(ON_SQLITE if kind == "sqlite" else ON_SERVERS), "poison"]
    at = lease / 2
    while True:
        for fault in rng.sample(deck, len(deck)):
            if at >= seconds:
                return
            yield at, fault, random.Random(rng.random())
            # Often close enough to overlap, and at times far enough apart for a rescue.
            at += lease * rng.choice([0.05, 0.2, 0.4, 0.6, 1.5])


class Faults:
    def __init__(self, *, app, url, server, networks, posts, producers, record, lease, calm):
        """`networks` has one for each post, and then the producers'."""
        self._app = app
        self._url = url
        self._server = server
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

    def kill(self, rng):
        if process := rng.choice(self._posts).upset("kill"):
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

    def cancel(self, rng):
        for key, job_id in list(self._producers.cancellable):
            self._record.note("cancel", key)
            try:
                self._app.cancel(job_id)
            except DatabaseError:
                return

    def pause(self, rng):
        queue = self._app.queue(rng.choice([*QUEUES, *LIMITED]))
        with suppress(DatabaseError):
            queue.pause()
        self._last(rng, 0.2, 1)
        for _ in range(120):
            with suppress(DatabaseError):
                return queue.resume()
            time.sleep(0.5)
        return queue.resume()

    def restart(self, rng, *, crash=False):
        with self._server_lock:
            self._server.stop(crash=crash)
            self._last(rng, 0, 1.5)
            self._server.start()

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
        networks, posts = self._some_networks(rng)
        for post in posts:
            post.upset("blackout")
        for network in networks:
            network.blackout()
        self._last(rng, 0.3, 2)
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
