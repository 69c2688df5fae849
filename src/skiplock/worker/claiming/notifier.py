"""Telling this worker and the others of the jobs that its outcomes and maintenance made ready."""

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from time import monotonic

from skiplock.client.notifications import Notification
from skiplock.errors import DatabaseError
from skiplock.model.outcome import Change, Continuation, Ending
from skiplock.store.insert import send_notification
from skiplock.store.workflows.maintenance import catch_up
from skiplock.worker.execution.execution import Execution
from skiplock.worker.shared import Shared


class Notifier:
    def __init__(self, shared: Shared) -> None:
        self._client, self._database = shared.client, shared.database
        self._post = shared.wakeups.put

    def made_ready(self, queue: str, *, behind: bool = False) -> None:
        self._post(Notification(queue, behind=behind))
        self.announce(queue)

    def announce(self, queue: str) -> None:
        if (notification := self._client.notification(queue)) is not None:
            with suppress(DatabaseError):  # Other workers poll as well.
                self._database.run(send_notification, notification)

    def settled(self, executions: Sequence[Execution], *, stopping: bool) -> bool:
        """Return whether any outcome was other than the completion of a job outside a workflow."""
        others = [
            (e, o) for e in executions for o in e.outcomes if o.state != "completed" or o.workflow
        ]
        ready = {each.claim.queue.name for each, o in others if o.state == "ready"}
        ready |= {o.dead_letter for _, o in others if type(o) is Ending and o.dead_letter}
        ready |= {name for _, o in others if type(o) is Continuation for name in o.woke or ()}
        if steps := [o for _, o in others if type(o) is Ending and o.workflow]:
            released = self._released_by(steps)
            for queue in released:
                self.made_ready(queue, behind=True)
            ready -= released
        for queue in ready:
            self.made_ready(queue)
        if delays := [o.delay for _, o in others if isinstance(o, Change) and o.delay]:
            self._post(monotonic() + min(delays))
        for queue in {claim.queue for claim in set(map(attrgetter("claim"), executions))}:
            # A slot is free, and unless it is stopping, this worker has room for the next job.
            if queue.settings.limited and stopping:
                self.announce(queue.name)
            elif queue.settings.limited:
                self._post(Notification(queue.name))
            if queue.reader.limiters:
                self._post("limiter")
        return bool(others)

    def _released_by(self, steps: Sequence[Ending]) -> set[str]:
        woke = {each.woke for each in steps}
        # These ended in a transaction that could not lock their workflow.
        if behind := {each.workflow for each in steps if each.woke is None}:
            with suppress(DatabaseError):  # Maintenance does this too.
                woke.update(self._database.run_once(catch_up, behind).values())
        return {name for names in woke for name in names or ()}
