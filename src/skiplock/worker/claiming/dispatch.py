"""Turning claimed rows into executions: those to run, and those whose outcome is decided."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby, repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from skiplock.codecs.codebook import CODEC_PREFIXES
from skiplock.model.encryption import codec_names, missing_codec
from skiplock.model.options import Policy
from skiplock.model.outcome import Outcome, handed_back, without_running
from skiplock.model.propagated import batch_key
from skiplock.model.record import Record
from skiplock.model.serialization import ANY, CODEC_PREFIX
from skiplock.store.queues import StoredSettings
from skiplock.tasks.definition import Definition, TaskDefinition
from skiplock.tasks.registry import Registry
from skiplock.worker import log
from skiplock.worker.execution.execution import ClaimBatch, Execution
from skiplock.worker.execution.lifecycle import StartMode

_UNKNOWN = TaskDefinition("unknown", lambda: None, {})
_terms = attrgetter("task", "options", "rescues", "open_starts", "cancelling", "deadline")


class Dispatched(NamedTuple):
    to_start: list[Execution]
    ended: list[Execution]
    # One of `to_start` for each run of alike jobs, so that a check need not look at every job.
    samples: list[Execution]


def dispatch(records: Sequence[Record], claim: ClaimBatch, registry: Registry) -> Dispatched:
    queue, codebook = claim.queue, claim.client.codebook
    batches: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    executions: list[Execution] = []
    ended: list[Execution] = []
    samples: list[Execution] = []
    # The next claim waits for this, so the usual jobs are told apart with no Python call each.
    heads = map(itemgetter(slice(len(CODEC_PREFIX))), map(attrgetter("payload"), records))
    bare = CODEC_PREFIXES.isdisjoint(heads) and not any(map(attrgetter("inputs"), records))
    names = registry.context_headers
    has_keys = any(map(attrgetter("limiters"), records))
    for _, group in groupby(records, _terms if bare else _terms_and_data):
        alike = list(group)
        first = alike[0]
        found = None if first.task in queue.contested else registry.find(queue.home, first.task)
        definition = found or _UNKNOWN
        marks = registry.info(found).secret if found else ()
        policy = _policy(queue.options, definition, marks, first.options)
        chain = registry.middleware_for(queue.home, definition)
        direct = definition.plain and not chain
        if definition.middleware:
            queue.sole = registry.sole(queue.home)
        result = ANY if found else None
        if found and first.inputs and first.inputs.continued:  # Only such a job has a result yet.
            result = found.result
        mode, terms = _start_mode(first, policy), (definition, policy, chain, direct, bare)
        # A keyword argument costs time, so the usual job has none.
        new: Callable[..., Execution] = partial(Execution, start_mode=mode) if mode else Execution
        decide = partial(
            without_running, policy=policy, codebook=codebook, result=result, decodes=not bare
        )
        decided: dict[int, Outcome | None] = {}
        if decide(first):
            _log_missing_codec(first, claim)
            decided = {record.id: decide(record) for record in alike}
        elif has_keys or definition.limiters:
            lacking = [record for record in alike if definition.lacks_keys(record.limiters)]
            decided = {record.id: registry.keys_outcome(record, policy) for record in lacking}
        if decided:
            for record in (record for record in alike if record.id in decided):
                ended.append(Execution(claim, (record,), *terms))
                ended[-1].skip([decided[record.id] or handed_back(record)])
            alike = [record for record in alike if record.id not in decided]
        if queue.batch_size == 1 or mode is StartMode.ISOLATED:
            executions += map(new, repeat(claim), zip(alike), *map(repeat, terms))
        else:
            for record in alike:
                # A batch has one timeout and one context, so its jobs must agree on both.
                context = names and batch_key(record.headers, names)
                if not (batch := batches[key := (record.options, mode, context)]):
                    executions.append(new(claim, batch, *terms))
                batch.append(record)
                if len(batch) == queue.batch_size:
                    del batches[key]
        samples += executions[-1:]
    # The most suspected go first, so that the culprit is found soonest.
    if any(each.start_mode is StartMode.ISOLATED for each in samples):
        executions.sort(key=lambda each: -each.records[0].open_starts)
    return Dispatched(executions, ended, samples)


def _terms_and_data(record: Record) -> object:
    i = record.inputs
    return _terms(record), codec_names(record), i and (i.continued, i.problem, i.cancelled)


@lru_cache(maxsize=1024)
def _policy(
    queue: StoredSettings, definition: Definition, marks: tuple[str, ...], job: str | None
) -> Policy:
    policy = queue.job_policy({**definition.policy, "secret": marks}, job)
    return replace(policy, dead_letter=None) if definition.is_durable else policy


def _log_missing_codec(record: Record, claim: ClaimBatch) -> None:
    logged, codebook = claim.queue.lacking, claim.client.codebook
    codec = missing_codec(record, codebook)
    if codec and codec not in logged and len(logged) < 100 and (error := codebook.lacks(codec)):
        logged.add(codec)
        log.error(f"Job {record.id} of {record.queue!r} is kept for another worker", error)


def _start_mode(record: Record, policy: Policy) -> StartMode:
    if record.open_starts:
        return StartMode.ISOLATED
    return StartMode.RECORDED if record.rescues or policy.retry.attempts == 1 else StartMode.AT_ONCE
