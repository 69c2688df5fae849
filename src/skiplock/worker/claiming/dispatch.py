"""Turning claimed jobs into runs, or straight into outcomes where they must not start."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from skiplock.codecs.codebook import CODEC_PREFIXES
from skiplock.errors import InvalidOption
from skiplock.model import outcome
from skiplock.model.encryption import codec_names
from skiplock.model.options import Policy, load_options
from skiplock.model.outcome import ALONE_AFTER, Outcome
from skiplock.model.record import Record
from skiplock.model.serialization import CODEC_PREFIX
from skiplock.store.queues import StoredSettings
from skiplock.tasks.definition import Definition, TaskDefinition
from skiplock.tasks.registry import Registry
from skiplock.worker import log
from skiplock.worker.execution.execution import ClaimBatch, Execution, StartMode

_UNKNOWN = TaskDefinition("unknown", lambda: None, {})
_terms = attrgetter("task", "options", "rescues", "open_starts", "cancelling", "deadline")


def dispatch(
    records: Sequence[Record], claim: ClaimBatch, registry: Registry
) -> tuple[list[Execution], list[Execution]]:
    """Return the runs to start, and those that already have their outcomes."""
    queue, codebook = claim.queue, claim.pipeline.codebook
    batches: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    executions: list[Execution] = []
    decided: list[Execution] = []
    # The next claim waits for this, so the usual jobs are told apart with no Python call each.
    heads = map(itemgetter(slice(len(CODEC_PREFIX))), map(attrgetter("payload"), records))
    bare = CODEC_PREFIXES.isdisjoint(heads) and not any(map(attrgetter("inputs"), records))
    for _, group in groupby(records, _terms if bare else _terms_and_data):
        alike = list(group)
        first = alike[0]
        found = None if first.task in queue.contested else registry.find(queue.home, first.task)
        definition = found or _UNKNOWN
        marks = registry.info(found).secret if found else ()
        policy = _policy(queue.options, definition, marks, first.options)
        usable = Policy() if isinstance(policy, InvalidOption) else policy
        lacking = (
            _lacking(first, each, claim) for each in (() if bare else codec_names(first)) if each
        )
        codec = next(filter(None, lacking), "")
        direct = definition.plain and not registry.middleware_for(queue.home, definition)
        if definition.middleware:
            queue.sole = registry.sole(queue.home)
        start_mode = _start_mode(first, usable)
        if _refusal(first, found, policy, codec) or (first.inputs and first.inputs.continued):
            for record in alike:
                end = _refusal(record, found, policy, codec)
                end = end or outcome.concluded(record, usable, codebook, definition.result)
                decided.append(
                    Execution(claim, (record,), definition, usable, outcomes=(end,), took=0)
                )
        elif queue.batch_size == 1 or start_mode is StartMode.ALONE:
            executions += [
                Execution(claim, (each,), definition, usable, start_mode, direct, bare)
                for each in alike
            ]
        else:
            for record in alike:
                # A batch has one timeout, so only jobs with the same policy share one.
                batch = batches[record.options, start_mode]
                if not batch:
                    executions.append(
                        Execution(claim, batch, definition, usable, start_mode, direct, bare)
                    )
                batch.append(record)
                if len(batch) == queue.batch_size:
                    del batches[record.options, start_mode]
    return executions, decided


def _terms_and_data(record: Record) -> object:
    i = record.inputs
    return _terms(record), codec_names(record), i and (i.continued, i.problem, i.cancelled)


@lru_cache(maxsize=1024)
def _policy(
    queue: StoredSettings, definition: Definition, marks: tuple[str, ...], job: str | None
) -> Policy | InvalidOption:
    try:
        return Policy.of(queue.policy(), definition.policy, {"secret": marks}, load_options(job))
    except Exception as error:
        return InvalidOption(outcome.summarise(error))


def _lacking(record: Record, codec: str, claim: ClaimBatch) -> str:
    """The job's codec, if this worker cannot read that."""
    if not (error := claim.pipeline.codebook.lacks(codec)):
        return ""
    if codec not in claim.queue.lacking and len(claim.queue.lacking) < 100:
        claim.queue.lacking.add(codec)
        log.error(f"Job {record.id} of {record.queue!r} is kept for another worker", error)
    return codec


def _refusal(
    record: Record, definition: Definition | None, policy: Policy | InvalidOption, lacking: str
) -> Outcome | None:
    if record.cancelling:
        return outcome.cancelled(record, policy if isinstance(policy, Policy) else Policy())
    if definition is None or lacking:
        return outcome.set_aside(record, lacking)
    if isinstance(policy, InvalidOption):
        return outcome.failed(record, Policy(), policy)
    return outcome.refusal(record, policy)


def _start_mode(record: Record, policy: Policy) -> StartMode:
    if record.open_starts >= ALONE_AFTER:
        return StartMode.ALONE
    return (
        StartMode.RECORD_START if record.rescues or policy.retry.attempts == 1 else StartMode.NONE
    )
