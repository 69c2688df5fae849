"""Prepares a job for display, with its secrets redacted and nothing decrypted."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import islice
from typing import Any

import msgspec

from skiplock.codecs.codebook import UNSTORED, Codebook
from skiplock.errors import InvalidOption, InvalidPayload, MissingCodec
from skiplock.model.job import AttemptError, Job, Original, secrets_of
from skiplock.model.job_log import StoredLog
from skiplock.model.limiters import load_uses
from skiplock.model.manifest import TaskInfo
from skiplock.model.options import all_secret, load_options
from skiplock.model.record import Origin, Record, State
from skiplock.model.redaction import CUT, EVERYTHING, HIDDEN, Secrets
from skiplock.model.sentinels import home_queue
from skiplock.monitor.words import preview
from skiplock.store.queries.filters import SEARCHED
from skiplock.store.queues import StoredSettings, TaskPolicies
from skiplock.store.workflows.step_inputs import has_inputs

MOST_VALUES = 2_000
DEEPEST = 30

# A codebook without the app's keys, so that nothing can be decrypted.
KEYLESS = Codebook()


@dataclass(frozen=True, slots=True)
class Value:
    """JSON values, or why they are not shown: "encrypted", "large", "unreadable" or "unstored"."""

    json: Any = None
    withheld: str | None = None


@dataclass(frozen=True, slots=True)
class ShownUse:
    limiter: str
    key: str | None
    cost: float


@dataclass(frozen=True, slots=True)
class Shown:
    id: int
    # The external source that counts this id, or None for Skiplock's own tables.
    source: str | None
    queue: str
    task: str | None
    state: State
    attempt: int
    priority: int
    group: str | None
    created_at: datetime
    run_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
    data: Value
    result: Value
    headers: Mapping[str, Any]
    errors: Sequence[AttemptError]
    # Done, total and message.
    progress: tuple[float, float | None, str | None] | None
    logs: Sequence[StoredLog]
    schedule: str | None
    workflow: int | None
    original: Original | None
    dead_letter: str | None
    limiters: Sequence[ShownUse]
    # Set only in a list, where a parked job's earlier error must not look like its reason.
    is_parked: bool = False

    def texts(self) -> Iterator[str]:
        """Yield every text that a search may match."""
        yield from (self.task or "", self.group or "")
        # The data as it is stored, as a list shows it, and as a job's page does.
        yield msgspec.json.encode(self.data.json).decode()
        yield from (preview(self.data.json), json.dumps(self.data.json, ensure_ascii=False))
        yield from _strings(self.data.json)
        yield from (f"{error} {error.traceback}" for error in self.errors)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


@dataclass(frozen=True)
class Censor:
    """Redacts jobs, using every setting that can mark a name as secret."""

    always: Collection[str]
    queues: Mapping[str, StoredSettings]
    tasks: Sequence[TaskInfo]
    declared: TaskPolicies
    # Reading options is slow, and most jobs of a list have the same.
    _known: dict[tuple[str, str | None, str | None], set[str]] = field(default_factory=dict)

    def marks(self, queue: str, task: str | None, options: str | None) -> set[str]:
        queue = home_queue(queue)
        try:
            # The secret names of a task's own queue also apply when the task runs in another queue.
            names = {queue, *(each.queue for each in self.tasks if task in each.names)}
            stored = [self.queues.get(name, StoredSettings()).options() for name in names]
            marks = {*all_secret(*stored, load_options(options), self.declared(queue, task))}
        except (InvalidOption, RecursionError):
            marks = {EVERYTHING}  # The options cannot be read, so hide everything.
        return marks.union(*(each.secret for each in self.tasks if each.may_run(queue, task)))

    def marks_of_task(self, task: str) -> set[str]:
        queues = {each.queue for each in self.tasks if task in each.names}
        return set[str]().union(*(self.marks(queue, task, None) for queue in queues))

    def marked(self, record: Record) -> set[str]:
        origin = Origin.load(record.origin)
        kinds = [(record.queue, record.task, record.options)]
        kinds += [(queue, origin.task, origin.options) for queue in origin.queues]
        self._known.update({kind: self.marks(*kind) for kind in kinds if kind not in self._known})
        return {*self.always, *origin.secret}.union(*map(self._known.__getitem__, kinds))

    def show(
        self,
        record: Record,
        source: str | None = None,
        logs: Sequence[StoredLog] = (),
        *,
        whole: bool = False,
    ) -> Shown:
        """Unless `whole`, long values are cut short."""
        marked = self.marked(record)
        secrets = secrets_of([record], KEYLESS, marked)
        mask = secrets.mask
        # A step's inputs are shown only on its parents' pages, with the parents' secrets hidden.
        job: Job[Any] = Job(_readable(record), KEYLESS)
        headers: dict[str, str] = {}
        errors: list[AttemptError] = []
        with suppress(InvalidPayload):
            headers = job.headers
        with suppress(msgspec.DecodeError, RecursionError):
            errors = job.errors
        data = _value(job, "data", record.payload, secrets, whole)
        result = _value(job, "result", record.result, secrets, whole)
        # Without the data, we cannot know which texts are secret. The worker masked only the
        # values of the secret names that it knew.
        no_data = data.withheld == "large"
        if no_data and marked:
            errors = [replace(each, message="", traceback="") for each in errors]
        if record.result and (no_data or (has_inputs(record) and not record.inputs)):
            result = Value(withheld="large")
        done, report = job.progress.done, job.progress
        message = report.message and not no_data and mask(report.message)
        # Like the group, a key may come from the data, so it is shown only if the data is.
        uses = [
            ShownUse(limiter, (HIDDEN if data.withheld else mask(key)) if key else None, cost)
            for limiter, key, cost in load_uses(record.limiters).uses
        ]
        return Shown(
            *(job.id, source, job.queue, job.task, job.state, job.attempt, job.priority),
            None if data.withheld else job.group and mask(job.group),
            *(job.created_at, job.run_at, job.started_at, job.finished_at, job.expires_at),
            data,
            result,
            {} if no_data else secrets.redact(headers),
            [replace(e, message=mask(e.message), traceback=mask(e.traceback)) for e in errors],
            None if done is None else (done, report.total, message or None),
            [_masked(page, secrets) for page in logs],
            *(job.schedule, job.workflow, job.original, job.dead_letter),
            uses,
        )


def _readable(record: Record) -> Record:
    """Clamp the times, since plain SQL can store values outside the range of a datetime."""
    names = "created_at", "run_at", "started_at", "finished_at", "deadline"
    times = {name: (at := getattr(record, name)) and min(max(0, at), 2.5e11) for name in names}
    return msgspec.structs.replace(record, inputs=None, **times)


def _masked(page: StoredLog, secrets: Secrets) -> StoredLog:
    lines = [msgspec.structs.replace(line, text=secrets.mask(line.text)) for line in page.lines]
    return msgspec.structs.replace(page, lines=lines)


def _value(
    job: Job[Any], part: str, stored: str | bytes | None, secrets: Secrets, whole: bool
) -> Value:
    if stored is not None and not stored:
        return Value(withheld="large")
    if part == "result" and stored == UNSTORED:
        return Value(withheld="unstored")
    try:
        return redacted(getattr(job, part), secrets, whole=whole)
    except MissingCodec:
        return Value(withheld="encrypted")
    except (InvalidPayload, RecursionError):
        return Value(withheld="unreadable")


def redacted(value: Any, secrets: Secrets, *, whole: bool) -> Value:
    try:
        return Value(secrets.redact(value if whole else _clipped(value, [MOST_VALUES], DEEPEST)))
    except RecursionError:
        return Value(withheld="unreadable")


def _clipped(value: Any, left: list[int], depth: int) -> Any:
    """`left` holds how many more values may be kept."""
    left[0] -= 1
    if isinstance(value, str):
        left[0] -= min(len(value), SEARCHED) // 100
        return value if len(value) <= SEARCHED else value[:SEARCHED] + CUT
    if not isinstance(value, dict | list):
        return value
    kept = {}
    for key, each in islice(value.items() if isinstance(value, dict) else enumerate(value), 500):
        if left[0] > 0 and depth:
            kept[key] = _clipped(each, left, depth - 1)
    if len(kept) < len(value):
        kept["…"] = f"… {len(value) - len(kept):,} more"
    return kept if isinstance(value, dict) else list(kept.values())
