"""Enqueueing workflows, cancelling and retrying some, and noting what the caller was told."""

import time
from contextlib import closing, suppress
from itertools import cycle

import msgspec

from skiplock import ConnectionLost, DatabaseError, Skiplock
from tests.soak.plans import SHAPES, Planner, compose, every
from tests.soak.producers import DRIVER_ERRORS
from tests.support.servers import connect


class Launcher:
    def __init__(self, url, rng, keys, record, lease, calm):
        self._url = url
        self._rng = rng
        self._keys = keys
        self._record = record
        self._lease = lease
        self._calm = calm
        self._planner = Planner(rng, keys, lease)
        self._to_retry = {}

    def run(self):
        """Offer about two workflows a second until the faults stop."""
        shapes = cycle(SHAPES)
        with closing(Skiplock(self._url)) as app:
            while not self._calm.wait(self._rng.uniform(0, 0.8)):
                self._launch(app, self._planner.plan(next(shapes)))
                with suppress(DatabaseError):
                    self._retry_ended()

    def _launch(self, app, plan):
        rng, key = self._rng, next(self._keys)
        # Drawn first, so that an outage does not change the workflows that follow.
        way = rng.choices(["own", "commit", "roll back"], [5, 3, 2])[0]
        victim = rng.choices([None, key, rng.choice(plan.steps).key], [7, 2, 1])[0]
        pause, retries = rng.uniform(0, 0.05) * self._lease, rng.random() < 0.6
        cleanup = rng.random() < 0.5
        self._record.note("offered", key, "workflow")
        self._record.note("plan", key, msgspec.json.encode(plan).decode())
        for step in every(plan.steps):
            self._record.note("step", step.key, step.task)
        target, calls = compose(app, plan)
        if way == "own":
            workflow = self._on_own(app, key, target)
        else:
            workflow = self._on_borrowed(app, key, target, commit=way == "commit")
        if workflow is None:
            return
        self._record.note("acknowledged", key, workflow.id)
        if victim:
            self._calm.wait(pause)
            self._record.note("cancel", victim)
            if victim != key:
                insist(workflow.handle(calls[victim]).cancel)
            elif insist(lambda: workflow.cancel(cleanup=cleanup)):
                self._record.note("cancelled", key, "with cleanup" * cleanup)
        if retries:
            self._to_retry[key] = workflow, plan

    def _on_own(self, app, key, target):
        try:
            return app.enqueue_workflow(target, name=str(key))
        except ConnectionLost:
            return None
        except DatabaseError:  # Each of the others promises that nothing was written.
            return self._record.note("withdrawn", key, "refused")

    def _on_borrowed(self, app, key, target, *, commit):
        may_exist = False
        with suppress(DatabaseError, *DRIVER_ERRORS), closing(connect(self._url)) as connection:
            workflow = app.enqueue_workflow(target, name=str(key), connection=connection)
            self._calm.wait(0.01)  # So that a worker has time to see what it must not.
            if commit:
                may_exist = True
                connection.commit()
                return workflow
            connection.rollback()
        return None if may_exist else self._record.note("withdrawn", key, "rolled back")

    def _retry_ended(self):
        for key, (workflow, plan) in list(self._to_retry.items()):
            if (state := workflow.get().state) in ("failed", "cancelled"):
                self._retry(key, workflow, plan, state)
            if state != "running":
                del self._to_retry[key]

    def _retry(self, key, workflow, plan, state):
        # A retry overwrites how the steps ended, so the audit has that from here.
        jobs = list(workflow.steps())
        self._record.note("retry", key, state)
        for job in jobs:
            errors = [f"{error.type}: {error.message}" for error in job.errors[-1:]]
            ended_at = job.finished_at and job.finished_at.timestamp()
            row = [job.id, job.state, 0, errors, ended_at, job.result]
            self._record.note("retry", job.data["key"], msgspec.json.encode(row).decode())
        for step in every(plan.steps):  # Also those of continuations that are yet to be stored.
            if step.broken:
                self._record.mark(step.key)
        insist(lambda: workflow.retry(force=True))  # Also after a step for its failure has run.


def insist(action):
    """Repeat it until it is answered, so that the audit knows that it was done."""
    for _ in range(240):
        with suppress(DatabaseError):
            return action()
        time.sleep(0.5)
    return action()
