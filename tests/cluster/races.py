"""Callers on different Galera nodes at the same instant, where a lock on one binds no other.

Each race yields, for each try, whether it went wrong.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count

import pymysql

from skiplock import ConnectionLost, DatabaseError, JobNotFound, Rate, Skiplock, Unique
from skiplock.model.sentinels import FETCHED
from skiplock.store.insert import insert
from skiplock.store.limits.admission import Request, admit
from tests.support.servers import connect, execute
from tests.support.waiting import until

TRIES = 40
FEW = 5
WRITERS = 8


class Races(ExitStack):
    def __init__(self, nodes):
        super().__init__()
        self._nodes = nodes
        self._urls = [node.url for node in nodes]
        self._threads = self.enter_context(ThreadPoolExecutor(WRITERS))
        self._apps = self._open("races")

    def run(self):
        """Yield the name of each fault, and whether it was seen in each try."""
        self._apps[0].migrate()
        execute(self._urls[0], "CREATE TABLE ballast (id serial PRIMARY KEY)")
        races = {
            "migrations at once that failed": self.migrations(),
            "jobs claimed twice or never": self.claims(),
            "claims over a concurrency limit": self.limit("capped", concurrency=1),
            "claims over a group's limit": self.limit("grouped", group_concurrency=1),
            "claims over a rate": self.limit("rated", rate=Rate(2, per=60)),
            "overlaps in an ordered group": self.limit("ordered", ordered=True),
            "claims over a limiter's concurrency": self.limiter("slots", concurrency=1),
            "claims over a limiter's rate": self.limiter("costs", rate=Rate(3, per=60)),
            "keys not given to exactly one job": self.keys(),
            "bulk inserts with wrong ids": self.bulk_ids(),
            "jobs kept after a rollback to a savepoint": self.savepoints(),
            "jobs not found on a lagging node": self.reads(),
            "jobs put ahead of an earlier one by a lagging node": self.order(),
            "duplicates of a job that had started elsewhere": self.duplicates(),
            "enqueues misreported by a node that lost its peers": self.lost_quorum(),
        }
        for name, race in races.items():
            yield name, list(race)

    def _open(self, schema):
        return [self.enter_context(closing(Skiplock(url, schema=schema))) for url in self._urls]

    def _at_once(self, action, apps=None):
        apps = apps or self._apps
        start = threading.Barrier(len(apps))

        def act(app):
            start.wait()
            return action(app)

        return list(self._threads.map(act, apps))

    def _make_others_lag(self):
        """The first node is done with this when the others begin to apply it."""
        execute(self._urls[0], "INSERT INTO ballast SELECT NULL FROM seq_1_to_30000")

    def _catch_up(self):
        for node in self._nodes:
            node.catch_up()

    def migrations(self):
        def migrates(app):
            with suppress(DatabaseError):
                app.migrate()
                return app.send("first", {}).id
            return None

        for number in range(FEW):
            yield None in self._at_once(migrates, self._open(f"fresh{number}"))

    def claims(self):
        def take_all(app):
            taken = []
            while found := app.queue("contested").fetch(3):
                taken += [claim.job.id for claim in found]
            return taken

        ids = [self._apps[0].send("contested", {}).id for _ in range(5 * TRIES)]
        self._catch_up()
        taken = [job_id for each in self._at_once(take_all) for job_id in each]
        return (taken.count(job_id) != 1 for job_id in ids)

    def limit(self, name, **limits):
        for number in range(FEW):
            self._apps[0].queue(queue := f"{name}{number}").override(**limits)
            # A queue's first claim changes its row in any case, and uses half of the rate.
            self._apps[0].send(queue, {}, group="one")
            self._apps[0].queue(queue).fetch()[0].complete()
            calls = {app: app.prepare(queue, {}, group="one") for app in self._apps}
            yield self._claim_at_once(calls) != 1

    def limiter(self, name, **limits):
        """Two nodes admit from a queue each, so that they meet on nothing but the limiter."""
        for number in range(FEW):
            (limiter := self._apps[0].limiter(f"{name}{number}")).override(**limits)
            calls = {}
            for node, app in enumerate(self._apps[:2]):
                queue = f"{limiter.name}_{node}"
                calls[app] = app.prepare(queue, {}, limiters=[limiter])
                # This makes the queue's row, and uses a third of the rate.
                app.send(queue, {}, limiters=[limiter])
                app.queue(queue).fetch()[0].complete()
            yield self._claim_at_once(calls) != 1

    def _claim_at_once(self, calls):
        """Each app enqueues and claims its call. Count the claims."""
        all_have_claimed = threading.Barrier(len(calls))
        return sum(self._at_once(partial(_claim_own, calls, all_have_claimed), list(calls)))

    def keys(self):
        for _ in range(TRIES):
            handles = self._at_once(lambda app: app.send("keyed", {}, unique="key"))
            made = sum(handle.created for handle in handles)
            yield made != 1 or len({handle.id for handle in handles}) != 1
            for claim in until(lambda: self._apps[0].queue("keyed").fetch(9)):
                claim.complete()

    def bulk_ids(self):
        def is_wrong(app):
            data = [{"node": self._apps.index(app), "n": n} for n in range(10)]
            handles = app.enqueue_many([app.prepare("bulk", each) for each in data])
            return [handle.get().data for handle in handles] != data

        for _ in range(TRIES // 4):
            yield from self._at_once(is_wrong)

    def savepoints(self):
        for app, url in zip(self._apps, self._urls, strict=True):
            with closing(connect(url)) as connection:
                app.send("kept", {}, connection=connection)
                connection.cursor().execute("SAVEPOINT here")
                app.send("undone", {}, connection=connection)
                connection.cursor().execute("ROLLBACK TO here")
                connection.commit()
            yield any(each.where(queue="undone").count() for each in self._apps)

    def reads(self):
        first, second, _ = self._apps
        for _ in range(FEW):
            self._make_others_lag()
            job_id = first.send("read", {}).id
            try:
                second.get(job_id)
            except JobNotFound:
                yield True
            else:
                yield False
            self._catch_up()

    def order(self):
        first, second, _ = self._apps
        for _ in range(FEW):
            self._make_others_lag()
            earlier = first.enqueue_many([first.prepare("order", {}) for _ in range(3)])
            yield second.send("order", {}).id < earlier[-1].id
            self._catch_up()

    def duplicates(self):
        """A job that has started cannot see a later commit, so it must not stand in for one."""
        first, second, _ = self._apps
        key = Unique("key", until="started")
        for _ in range(FEW):
            first.send("waiting", {}, unique=key)
            self._catch_up()
            self._make_others_lag()
            [claim] = first.queue("waiting").fetch()
            dropped = False
            # A conflict at the commit is the right answer too.
            with suppress(pymysql.OperationalError), closing(connect(self._urls[1])) as connection:
                handle = second.send("waiting", {}, unique=key, connection=connection)
                connection.cursor().execute("INSERT INTO ballast VALUES (NULL)")
                connection.commit()
                dropped = not handle.created
            yield dropped
            claim.complete()
            self._catch_up()
            first.queue("waiting").purge()

    def lost_quorum(self):
        """A commit that was on its way may stand, though its node could not say so."""
        app, keys, acknowledged = self._apps[0], count(), []

        def write_until_error():
            while True:
                key = next(keys)
                try:
                    app.enqueue_many([app.prepare("quorum", key), app.prepare("quorum", key)])
                except ConnectionLost:
                    return key, {0, 2}
                except DatabaseError:
                    return key, {0}
                acknowledged.append(key)

        writers = [self._threads.submit(write_until_error) for _ in range(WRITERS)]
        until(lambda: len(acknowledged) > 10 * WRITERS)
        first, second, third = (node.host for node in self._nodes)
        with second.unheard_by(first), third.unheard_by(first):
            until(lambda: all(writer.done() for writer in writers), 90)
        until(lambda: all(node.is_one_of(len(self._nodes)) for node in self._nodes), 90)
        self._catch_up()
        select = "SELECT payload FROM races_job WHERE queue = 'quorum'"
        stored = [int(payload) for (payload,) in execute(self._urls[1], select)]
        for key, allowed in [
            *(each.result() for each in writers),
            *((k, {2}) for k in acknowledged),
        ]:
            yield stored.count(key) not in allowed


def _claim_own(calls, all_have_claimed, app):
    """Enqueue and claim in one transaction, so that no two nodes can meet on a job's row."""
    job, pauses = calls[app]._job, [all_have_claimed]

    async def operation(db):
        async with db.transaction():
            await insert(db, [job])
            admitted = await admit(db, Request(FETCHED, job.queue, 1, 2**20))
            if pauses:  # Not again when a conflict has it run again.
                pauses.pop().wait(30)
        return len(admitted.records)

    return app._client().run(operation)
