"""Enqueueing, signalling, cancelling and watching durable functions, and noting each answer."""

import time
from collections import Counter, deque
from contextlib import closing, suppress
from functools import partial

import msgspec

from skiplock import ConnectionLost, DatabaseError, ResultTimeout, Skiplock
from tests.soak.durable.scripts import LONG_WAIT, Author, every
from tests.soak.launchers import insist
from tests.soak.producers import DRIVER_ERRORS
from tests.soak.queues import ORDINARY
from tests.support.servers import connect


class Caller:
    """`watch` may run on other threads. All else belongs to one thread."""

    def __init__(self, url, rng, keys, record, calm):
        self._url = url
        self._rng = rng
        self._record = record
        self._calm = calm
        self._author = Author(rng, keys)
        self._app = Skiplock(url)
        self._message = self._app.signal("message", tuple[int, int])
        self._serials = Counter()
        # What to do once a function has marked a key, and what to do at a monotonic time.
        self._on_mark, self._timed = {}, deque()
        # The key and the handle of the latest function that emits.
        self._to_watch = deque(maxlen=1)

    def close(self):
        self._app.close()

    def run(self):
        """Offer about three functions a second until the faults stop, and leave none waiting."""
        while not self._calm.wait(self._rng.uniform(0, 0.6)):
            self.launch()
            self.attend()
        for key in list(self._on_mark):
            self._on_mark.pop(key)(is_marked=False)
        while self._timed:
            self._timed.popleft()[1]()

    def launch(self):
        """Offer a random function, and return whether it may exist."""
        [way] = self._rng.choices(["own", "commit", "roll back"], [16, 3, 1])
        return self.offer(self._author.script(), self._rng.choice(ORDINARY), way)

    def offer(self, script, queue="default", way="own"):
        self._record.note("offered", script.key, script.task)
        self._record.note("script", script.key, msgspec.json.encode(script).decode())
        for action in every(script.actions):
            self._record.note("action", action.key, f"durable_{action.kind}")
            self._send(action.key, action.moments.count("before"))
        data = {"key": script.key, "script": msgspec.to_builtins(script)}
        enqueue = partial(self._app.send, queue, data, task=script.task)
        answer, handle = self._write(enqueue, way)
        if answer == "withdrawn":
            self._record.note("withdrawn", script.key)
            return False
        if handle:
            self._record.note("acknowledged", script.key, handle.id)
            if any(action.kind == "emit" for action in script.actions):
                self._to_watch.append((script.key, handle))
        for action in every(script.actions):
            if action.kind in ("receive", "time_out"):
                self._on_mark[action.key] = partial(self._answer, action)
        if script.ending == "wait":
            self._on_mark[script.key] = partial(self._end, script.key, handle)
        return True

    def attend(self):
        """Do what has become due, and return whether anything is left."""
        for key in [key for key in self._on_mark if self._record.is_marked(key)]:
            self._on_mark.pop(key)(is_marked=True)
        while self._timed and self._timed[0][0] <= time.monotonic():
            self._timed.popleft()[1]()
        return bool(self._on_mark or self._timed)

    def _once_parked(self, action):
        self._timed.append((time.monotonic() + LONG_WAIT, action))

    def _answer(self, action, *, is_marked):
        if action.kind == "time_out":
            self._send(action.key, int(is_marked))
            return
        self._send(action.key, action.moments.count("during"))
        # Some get one more than they receive, which must be left.
        number = action.moments.count("parked") + (action.key % 4 == 0)
        self._once_parked(partial(self._send, action.key, number))

    def _end(self, key, handle, *, is_marked):
        if not (handle and is_marked):
            self._send(key, 1)
        elif key % 2:
            self._once_parked(partial(self._cancel, key, handle))
        else:
            self._cancel(key, handle)

    def _cancel(self, key, handle):
        self._record.note("cancel", key)
        insist(handle.cancel)

    def _send(self, key, number):
        """Send until so many are acknowledged. Each try has a serial number of its own."""
        for _ in range(number):
            insist(partial(self._send_one, key))

    def _send_one(self, key):
        while True:
            self._serials[key] += 1
            serial = self._serials[key]
            way = ["own", "commit", "own", "roll back", "commit"][(key + serial) % 5]
            answer, _ = self._write(partial(self._message.send, key, (key, serial)), way)
            self._record.note("signal", key, f"{serial} {answer}")
            if answer == "acknowledged":
                return
            if way != "roll back":
                raise DatabaseError(f"Signal {serial} of key {key} was not acknowledged.")

    def _write(self, write, way):
        """Return "acknowledged", "withdrawn" or "unknown", and with the first the result."""
        if way == "own":
            try:
                return "acknowledged", write()
            except ConnectionLost:
                return "unknown", None
            except DatabaseError:  # Each of the others promises that nothing was written.
                return "withdrawn", None
        answer = "withdrawn"
        with suppress(DatabaseError, *DRIVER_ERRORS), closing(connect(self._url)) as connection:
            result = write(connection=connection)
            self._calm.wait(0.002)  # So that a worker has time to see what it must not.
            if way == "commit":
                answer = "unknown"
                connection.commit()
                return "acknowledged", result
            connection.rollback()
        return answer, None

    def watch(self):
        """Follow one new function after another, resuming after each pause or error."""
        while not self._calm.wait(0.05):
            try:
                key, handle = self._to_watch.pop()
            except IndexError:
                continue
            offset, kind = None, "value"
            while kind == "value" and not self._calm.wait(0.05):
                with suppress(DatabaseError, ResultTimeout):
                    for update in handle.watch(after=offset, timeout=1):
                        offset, kind = update.offset, update.kind
                        seen = msgspec.json.encode([offset, kind, update.value]).decode()
                        self._record.note("watched", key, seen)
