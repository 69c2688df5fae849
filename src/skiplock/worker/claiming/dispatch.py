"""Turning claimed jobs into runs, or straight into outcomes where they must not start."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import Any

from skiplock.codecs.codebook import SEALED
from skiplock.errors import InvalidOption
from skiplock.model import outcome
from skiplock.model.encryption import codec_names
from skiplock.model.options import Policy, load_options
from skiplock.model.outcome import ALONE_AFTER, Outcome
from skiplock.model.record import Record
from skiplock.model.serialization import SEAL
from skiplock.store.queues import StoredSettings
from skiplock.tasks.definition import Definition, TaskDefinition
from skiplock.tasks.registry import Catalogue
from skiplock.worker import log
from skiplock.worker.execution.execution import Care, Lot, Run

_UNKNOWN = TaskDefinition("unknown", lambda: None, {})
_terms = attrgetter("task", "options", "rescues", "open_starts", "cancelling", "deadline")


def sort_out(
    records: Sequence[Record], lot: Lot, catalogue: Catalogue
) -> tuple[list[Run], list[Run]]:
    """Return the runs to start, and those that already have their outcomes."""
    line, codebook = lot.line, lot.outgoing.codebook
    batches: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    runs: list[Run] = []
    decided: list[Run] = []
    # The next claim waits for this, so the usual jobs are told apart with no Python call each.
    heads = map(itemgetter(slice(len(SEAL))), map(attrgetter("payload"), records))
    bare = SEALED.isdisjoint(heads) and not any(map(attrgetter("inputs"), records))
    for _, group in groupby(records, _terms if bare else _terms_and_data):
        alike = list(group)
        first = alike[0]
        found = None if first.task in line.contested else catalogue.find(line.home, first.task)
        definition = found or _UNKNOWN
        marks = catalogue.about(found).secret if found else ()
        policy = _policy(line.options, definition, marks, first.options)
        usable = Policy() if isinstance(policy, InvalidOption) else policy
        lacking = (
            _lacking(first, each, lot) for each in (() if bare else codec_names(first)) if each
        )
        codec = next(filter(None, lacking), "")
        direct = definition.plain and not catalogue.middleware_for(line.home, definition)
        if definition.middleware:
            line.sole = catalogue.sole(line.home)
        care = _care(first, usable)
        if _refusal(first, found, policy, codec) or (first.inputs and first.inputs.continued):
            for record in alike:
                end = _refusal(record, found, policy, codec)
                end = end or outcome.concluded(record, usable, codebook, definition.result)
                decided.append(Run(lot, (record,), definition, usable, outcomes=(end,), took=0))
        elif line.batch_size == 1 or care is Care.ALONE:
            runs += [Run(lot, (each,), definition, usable, care, direct, bare) for each in alike]
        else:
            for record in alike:
                # A batch has one timeout, so only jobs with the same policy share one.
                batch = batches[record.options, care]
                if not batch:
                    runs.append(Run(lot, batch, definition, usable, care, direct, bare))
                batch.append(record)
                if len(batch) == line.batch_size:
                    del batches[record.options, care]
    return runs, decided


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


def _lacking(record: Record, codec: str, lot: Lot) -> str:
    """The job's codec, if this worker cannot read that."""
    if not (error := lot.outgoing.codebook.lacks(codec)):
        return ""
    if codec not in lot.line.lacking and len(lot.line.lacking) < 100:
        lot.line.lacking.add(codec)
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


def _care(record: Record, policy: Policy) -> Care:
    if record.open_starts >= ALONE_AFTER:
        return Care.ALONE
    return Care.RECORD_START if record.rescues or policy.retry.attempts == 1 else Care.NONE
