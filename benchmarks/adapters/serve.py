"""Runs a Python adapter for the harness: one JSON command per line in, one JSON reply out."""

import asyncio
import importlib
import inspect
import itertools
import json
import multiprocessing
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

CONFIG = json.loads(sys.argv[1])
TEXT = "x" * CONFIG["payload"]
module = importlib.import_module(f"benchmarks.adapters.{CONFIG['adapter']}")
if CONFIG["settings"].pop("uvloop", False):
    module.new_event_loop = importlib.import_module("uvloop").new_event_loop
runner = asyncio.Runner(loop_factory=getattr(module, "new_event_loop", None))

calls = itertools.count()  # Unlike `+= 1`, next() loses no count between threads.
reports = itertools.count()
first_call = None
latencies = []


def seen(text):
    global first_call
    if first_call is None:
        first_call = time.monotonic()
    next(calls)


def seen_stamped(text):
    latencies.append(time.monotonic() - float(text))
    seen(text)


def finish(result):
    return runner.run(result) if inspect.iscoroutine(result) else result


def connect():
    handler = seen_stamped if CONFIG["stamped"] else seen
    adapter = module.Adapter(CONFIG["url"], handler, **CONFIG["settings"])
    if hasattr(adapter, "connect"):
        finish(adapter.connect())
    return adapter


def repeat(action, seconds, *args):
    """Call a plain function until the time is up, and return how many calls that made."""
    done, deadline = 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        action(*args)
        done += 1
    return done


async def repeat_async(action, seconds, tasks, *args):
    async def lane():
        done = 0
        while time.monotonic() < deadline:
            await action(*args)
            done += 1
        return done

    deadline = time.monotonic() + seconds
    return sum(await asyncio.gather(*(lane() for _ in range(tasks))))


class Commands:
    @cached_property
    def adapter(self):
        return connect()

    def install(self):
        finish(self.adapter.install())

    def load(self, jobs, batch):
        for done in range(0, jobs, batch):
            finish(self.adapter.enqueue_many([TEXT] * min(batch, jobs - done)))

    def enqueue(self, seconds, tasks=1, batch=None):
        """Enqueue as fast as possible."""
        action, argument = self._sender(tasks, batch), [TEXT] * batch if batch else TEXT
        began = time.monotonic()
        if inspect.iscoroutinefunction(action):
            done = finish(repeat_async(action, seconds, tasks, argument))
        else:
            done = repeat(action, seconds, argument)
        return {"jobs": done * (batch or 1), "seconds": time.monotonic() - began}

    def pace(self, times, gap, batch=None):
        """Enqueue jobs that hold the time of their enqueue call, `gap` apart on average."""
        action = self._sender(1, batch)
        due = time.monotonic()

        def texts():
            nonlocal due
            for _ in range(times):
                due += gap * random.uniform(0.5, 1.5)  # Never in step with a poll.
                time.sleep(max(0, due - time.monotonic()))
                text = f"{time.monotonic():.6f}".ljust(len(TEXT), "0")
                yield [text] * batch if batch else text

        async def send():
            for argument in texts():
                await action(argument)

        # One run of the loop, so that starting it is no part of the latency.
        if inspect.iscoroutinefunction(action):
            finish(send())
        else:
            for argument in texts():
                action(argument)

    def crowd(self, seconds, size, processes):
        """Enqueue from many threads or processes, each with an adapter and so a connection."""
        forking = multiprocessing.get_context("fork")
        start, results = forking.Barrier(size, timeout=60), forking.SimpleQueue()

        def member():
            enqueue = connect().enqueue
            enqueue(TEXT)
            start.wait()
            results.put((time.monotonic(), repeat(enqueue, seconds, TEXT), time.monotonic()))

        kind = forking.Process if processes else threading.Thread
        for _ in range(size):
            kind(target=member, daemon=True).start()
        began, done, ended = zip(*(results.get() for _ in range(size)), strict=True)
        return {"jobs": sum(done), "seconds": max(ended) - min(began)}

    def call(self, method, seconds):
        """Return how many times a second one of the adapter's methods runs."""
        action, began = getattr(self.adapter, method), time.monotonic()
        return repeat(action, seconds) / (time.monotonic() - began)

    def without_queue(self, count):
        action, began = self.adapter.without_queue, time.monotonic()
        finish(action([TEXT] * count))
        return time.monotonic() - began

    def await_results(self, durations, callers):
        with ThreadPoolExecutor(callers) as threads:
            return list(threads.map(self.adapter.lateness, durations))

    def report(self):
        taken = latencies[:]
        del latencies[: len(taken)]
        return {
            "handled": next(calls) - next(reports),  # Reading the count adds one to it.
            "first_call": first_call,
            "latencies": taken,
            "cpu": time.process_time(),
        }

    def work(self):
        # Some workers insist on the main thread, so commands move to another.
        adapter = self.adapter
        reply(None)
        threading.Thread(target=self.serve, daemon=True).start()
        finish(adapter.work())
        sys.exit("The worker stopped by itself.")

    def serve(self):
        for line in sys.stdin:
            name, arguments = json.loads(line)
            reply(getattr(self, name)(**arguments))
        os._exit(0)  # The harness has gone.

    def _sender(self, tasks, batch):
        if batch:
            return self.adapter.enqueue_many
        return (tasks == 1 and getattr(self.adapter, "enqueue", None)) or self.adapter.aenqueue


def reply(value):
    print(json.dumps(value), file=replies, flush=True)


with open(CONFIG["replies"], "w") as replies:
    Commands().serve()
