"""`Operator`: the changes that the board and the commands make, each with an activity entry."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from skiplock.client.handle import Handle
from skiplock.client.limiter import Limiter
from skiplock.client.workflow import Workflow
from skiplock.errors import DatabaseError, SkiplockError, UsageError
from skiplock.model import validation
from skiplock.model.call import Call
from skiplock.model.serialization import ANY
from skiplock.monitor import limiters, words
from skiplock.monitor.durable import signals
from skiplock.monitor.making import Maker
from skiplock.monitor.monitor import Monitor, NotFound
from skiplock.monitor.query import CHANGES, Matching, Query
from skiplock.monitor.words import counted, listed
from skiplock.store import activity, queues, workers
from skiplock.store.activity import ActivityEntry
from skiplock.store.workers import LEAST_WORKER_ID, WorkerCommand, WorkerStatus


class Operator:
    """Unless it says otherwise, a method returns its report for the user."""

    def __init__(self, monitor: Monitor, name: str) -> None:
        self.monitor, self.name = monitor, name
        self._jobs = monitor.jobs
        self._client = self._jobs._database

    @contextmanager
    def recording(self, action: str) -> Iterator[ActivityEntry]:
        """Log an action before it is made, and then the `outcome` that the caller gives it."""
        self._client.run(activity.write, entry := ActivityEntry(self.name, action))
        is_refused = False
        try:
            yield entry
        except BaseException as error:
            is_refused = isinstance(error, SkiplockError) and not isinstance(error, DatabaseError)
            is_refused = is_refused and entry.outcome is None
            entry.outcome = entry.outcome or f"It was stopped by {type(error).__name__}."
            raise
        finally:
            self.monitor.outdate()
            with suppress(DatabaseError):  # The change must not be reported as failed.
                self._client.run(activity.delete if is_refused else activity.write, entry)
                self._client.run(activity.prune)

    @contextmanager
    def changing(self, change: str, which: str, made: Sequence[Matching]) -> Iterator[None]:
        """Log one of `CHANGES`. `made` has each selection that the block changes."""
        with self.recording(f"{change.replace('_', ' ')} jobs: {which}") as entry:
            try:
                yield
            except BaseException as error:
                if any(each.changed for each in made):
                    entry.outcome = CHANGES[change].summary(made, type(error).__name__)
                raise
            entry.outcome = CHANGES[change].summary(made)

    def enqueue(self, make: Maker, call: Call[Any]) -> tuple[str, Handle[Any]]:
        with self.recording(f"enqueue {call.task or 'a job'} in {make.queue}") as entry:
            [handle] = self._jobs.enqueue_many([call])
            job = f"{handle.id}:{make.source}" if make.source else handle.id
            entry.outcome = f"Enqueued job {job} in {make.queue}."
            if not handle.created:
                entry.outcome = f"Job {job} holds that unique key, so none was added."
            return entry.outcome, handle

    def pause_queue(self, name: str, seconds: float | None) -> tuple[str, float]:
        """Also return when the pause ends. An earlier pause may last longer."""
        with self.recording(f"pause the queue {name}") as entry:
            self._jobs.queue(name).pause(seconds)
            until = limiters.paused_until(self._client.run(queues.read, [name])[name])
            entry.outcome = words.paused(name, seconds, until, self.monitor.now())
            return entry.outcome, until

    def resume_queue(self, name: str) -> str:
        with self.recording(f"resume the queue {name}") as entry:
            self._jobs.queue(name).resume()
            entry.outcome = f"Resumed {name}."
            return entry.outcome

    def override_queue(self, name: str, options: Mapping[str, Any]) -> str:
        with self.recording(f"override the queue {name}") as entry:
            self._jobs.queue(name).override(**options)
            entry.outcome = f"{name} now has {words.settings(options)}."
            return entry.outcome

    def clear_overrides(self, name: str) -> str:
        with self.recording(f"clear the overrides of the queue {name}") as entry:
            self._jobs.queue(name).clear_overrides()
            entry.outcome = f"{name} has no overrides now."
            return entry.outcome

    def clear_declaration(self, name: str) -> str:
        with self.recording(f"forget the declaration of the queue {name}") as entry:
            stored = self._client.run(queues.read, [name])[name]
            if not stored.declared:
                raise UsageError(f"The queue {name!r} has no stored declaration.")
            self._jobs.queue(name).clear_declaration()
            entry.outcome = f"{name} no longer has the declaration {stored.declared}."
            return entry.outcome

    def _limiter(self, name: str) -> Limiter:
        return Limiter(validation.name("limiter", name), {}, lambda: self._client)

    def pause_limiter(self, name: str, key: str | None, seconds: float | None) -> tuple[str, float]:
        """Also return when the pause ends. An earlier pause may last longer."""
        key = validation.optional(validation.key)("key", key)
        with self.recording(f"pause {(subject := f'the {words.limiter_key(name, key)}')}") as entry:
            self._limiter(name).pause(seconds, key=key)
            until = self._client.run(limiters.pause_of, name, key)
            entry.outcome = words.paused(subject, seconds, until, self.monitor.now())
            return entry.outcome, until

    def resume_limiter(self, name: str, key: str | None) -> tuple[str, float]:
        """Also return when the whole limiter's pause ends, which outlasts a key's."""
        with self.recording(f"resume the {words.limiter_key(name, key)}") as entry:
            self._limiter(name).resume(key=key)
            entry.outcome = f"Resumed the {words.limiter_key(name, key)}."
            if until := self._client.run(limiters.pause_of, name, None):
                end = words.pause_end(until, self.monitor.now())
                entry.outcome += f" The whole limiter is still paused {end}."
            return entry.outcome, until

    def pause_schedule(self, name: str) -> str:
        with self.recording(f"pause the schedule {name}") as entry:
            self._jobs.schedules.pause(name)
            entry.outcome = f"Paused {name}."
            return entry.outcome

    def resume_schedule(self, name: str) -> str:
        with self.recording(f"resume the schedule {name}") as entry:
            self._jobs.schedules.resume(name)
            entry.outcome = f"Resumed {name}."
            return entry.outcome

    def run_schedule(self, name: str) -> tuple[str, Handle[Any] | Workflow[Any], str | None]:
        """Also return what was enqueued, and the name of its source."""
        with self.recording(f"run the schedule {name}") as entry:
            source = self._client.sources.of(self._jobs.schedules.get(name).queue).name
            made = self._jobs.schedules.run_now(name)
            job = f"{made.id}:{source}" if source else made.id
            if isinstance(made, Workflow):
                entry.outcome = f"Enqueued workflow {made.id} for {name}."
            elif made.created:
                entry.outcome = f"Enqueued job {job} for {name}."
            else:
                entry.outcome = f"Job {job} holds the unique key of {name}, so none was added."
            return entry.outcome, made, source

    def retry_workflow(self, id: int, *, force: bool = False) -> tuple[str, int]:
        """Also return how many steps were retried."""
        with self.recording(f"retry workflow {id}") as entry:
            count = self._jobs.workflow(id).retry(force=force)
            advice = self._advice_on_letters(id)
            if not count:
                raise UsageError(
                    f"No step was retried.{advice or ' None has failed or was cancelled.'}"
                )
            entry.outcome = f"Brought back {counted(count, 'step')}.{advice}"
            return entry.outcome, count

    def _advice_on_letters(self, workflow: int) -> str:
        failed = self.monitor.page(Query("failed", workflow=workflow), seconds=1).jobs
        holders = {job.id: job.dead_letter for job in failed if job.dead_letter}
        kept = {job.id for job in failed if self.monitor.letter_of(job)}
        advice = ""
        if names := sorted({holders[id] for id in kept}):
            advice = f" A step with a dead letter needs a redrive, from {listed(names)}."
        if holders.keys() - kept:
            advice += " A step whose dead letter was deleted or handled cannot run again."
        return advice

    def cancel_workflow(self, id: int, *, cleanup: bool = True) -> tuple[str, bool]:
        """Also return whether the workflow was running."""
        with self.recording(f"cancel workflow {id}") as entry:
            was_running = self._jobs.workflow(id).cancel(cleanup=cleanup)
            steps = "Any clean-up steps still run." if cleanup else "No clean-up step will run."
            entry.outcome = f"Workflow {id} had already ended."
            if was_running:
                entry.outcome = f"Cancelled workflow {id}. Running steps are asked to stop. {steps}"
            return entry.outcome, was_running

    def command_workers(
        self, names: Sequence[str] | None, command: WorkerCommand
    ) -> tuple[str, list[WorkerStatus]]:
        """Also return the workers. They are given by name or by id, and None means all."""
        alive = self._jobs.workers()
        known = {text for each in alive for text in (each.name, str(each.id))}
        for name in set(names or ()) - known:
            hint = validation.did_you_mean(name, [each.name for each in alive])
            raise NotFound(f"No worker {name!r} is running.{hint}")
        if not (chosen := [e for e in alive if names is None or {e.name, str(e.id)} & {*names}]):
            raise NotFound("No worker is running.")
        if old := [each.name for each in chosen if each.id < LEAST_WORKER_ID]:
            raise UsageError(f"Workers of release 0.1 take no commands: {listed(old)}.")
        with self.recording(f"{command} {listed([each.name for each in chosen], 20)}") as entry:
            for each in chosen:
                self._client.run(workers.send_command, each.id, command)
            entry.outcome = f"Asked {counted(len(chosen), 'worker')} to {command}."
            entry.outcome += {
                "pause": " Running jobs go on.",
                "stop": " Running jobs get the grace period. A supervisor starts a new worker.",
            }.get(command, "")
            return entry.outcome, chosen

    def send_signal(self, name: str, key: str, text: str) -> bool:
        """Send JSON as a signal. Return whether it was checked against the signal's type."""
        # The key and the value may be secret, so the log has neither.
        with self.recording(f"send the signal {name}") as entry:
            is_checked = signals.send(self._jobs, name, key, text)
            entry.outcome = f"Sent the signal {name}."
            return is_checked

    def signal_job(
        self,
        id: int,
        text: str,
        *,
        name: str | None = None,
        slot: int | None = None,
        claim: int | None = None,
    ) -> tuple[str, bool]:
        """Send the signal that a job waits for. Return its name, and whether `text` was checked.

        A `slot` and a `claim` from a `Timeline` choose the very wait that the user saw.
        """
        with self.recording(f"signal job {id}") as entry:
            record, waits = self.monitor.waits_of(id)
            # The job is read again, so that the waits cannot be those of a later claim.
            if claim is not None and claim != self.monitor.waits_of(id)[0].claim:
                raise UsageError(
                    f"Job {id} has run again since, so nothing was sent. Look at it again."
                )
            wait = signals.chosen(record, waits, name, slot)
            sent = signals.name_of(wait.title), signals.send_to(self._jobs, record, wait, text)
            entry.outcome = f"Sent the signal {sent[0]}."
            return sent

    def resolve(self, id: int, use: str, title: str | None = None) -> str:
        """Resolve a job's divergence, unless it has another `title`."""
        with self.recording(f"resolve job {id}") as entry:
            record, waits = self.monitor.waits_of(id)
            if title and any(wait.kind == "divergence" and wait.title != title for wait in waits):
                raise UsageError(f"Job {id} has since diverged at another call. Look at it again.")
            if not Handle[Any](self._client, id, ANY).resolve(use):  # type: ignore[arg-type]
                raise UsageError(f"Job {id} is {record.state}, and has no divergence to resolve.")
            entry.outcome = f"Job {id} goes on with the {use} call."
            return entry.outcome
