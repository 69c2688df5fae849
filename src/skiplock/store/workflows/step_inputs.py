"""Giving claimed steps the outputs of their parents."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from skiplock.codecs.codebook import CODEC_PREFIXES, split
from skiplock.db.connection import StoreConnection
from skiplock.model import outcome
from skiplock.model.job import read_errors
from skiplock.model.record import Record, origin_of
from skiplock.model.workflows.inputs import LARGEST_INPUTS, Inputs, Outputs, Refs
from skiplock.store import records
from skiplock.store.lists import MOST_CHARACTERS, batches
from skiplock.store.settle import settle
from skiplock.store.workflows import read, rows
from skiplock.store.workflows.rows import CONTINUED

_decode_inputs = msgspec.json.Decoder(dict[str, Refs]).decode


class Result(NamedTuple):
    size: int
    # None until the result is read.
    text: str | None


_NOTHING = Result(0, "null")


def has_inputs(record: Record) -> bool:
    return bool(record.origin and origin_of(record.origin).has_inputs and not record.is_message)


async def attach_within(db: StoreConnection, claimed: Sequence[Record], size: int) -> list[Record]:
    """Return the jobs to run. Once their inputs pass `size`, the rest are handed back."""
    kept, surplus = await attach(db, claimed, size)
    for record in kept:
        inputs = record.inputs
        if record.origin and origin_of(record.origin).queues:
            if inputs and (inputs.problem or inputs.continued):
                record.inputs = None  # A dead letter is still useful without its inputs.
        elif inputs and inputs.continued and not inputs.outputs:
            record.inputs = await _with_cause(db, record.id, inputs)
        elif has_inputs(record) and not inputs:
            record.inputs = Inputs({}, problem="Its workflow is gone, with the outputs it needs.")
    if surplus:
        await settle(db, list(map(outcome.handed_back, surplus)))
    return kept


async def attach(
    db: StoreConnection, jobs: Sequence[Record], size: int
) -> tuple[list[Record], list[Record]]:
    """Give jobs their inputs. Return the jobs that got or need none, and the jobs past `size`."""
    d = db.dialect
    # A dead letter has the inputs of the step that failed.
    steps = {each.id: origin_of(each.origin).id or each.id for each in jobs if has_inputs(each)}
    found = await rows.select(db, "j.id, j.kind, j.inputs", d.by_ids(d.step), set(steps.values()))
    of_step = {id: (inputs, kind == CONTINUED) for id, kind, inputs in found}
    wants = {id: of_step[step] for id, step in steps.items() if step in of_step}
    # The steps of a fan-out all have the same inputs, which are decoded once.
    refs = {want: _decode_inputs(want[0]) for want in set(wants.values())}
    needs = {want: set(_ids(each)) for want, each in refs.items()}
    results = await read_results(db, set().union(*needs.values()), size)
    for job, (inputs, is_continued) in wants.items():
        if is_continued and needs[inputs, is_continued] - results.keys():
            results |= await _skipped_by_design(db, steps[job])
    sizes = {
        want: sum([results[id].size for id in ids if id in results]) for want, ids in needs.items()
    }
    kept, surplus = [], []
    taken: set[tuple[str, bool]] = set()
    for record in jobs:
        if (want := wants.get(record.id)) and want not in taken:
            if taken and size <= 0:
                surplus.append(record)
                continue
            taken.add(want)
            size -= sizes[want]
        kept.append(record)
    fitting = {id for want in taken if sizes[want] <= LARGEST_INPUTS for id in needs[want]}
    await read_large(db, results, fitting)
    made = {want: _inputs(refs[want], results, sizes[want], want[1]) for want in taken}
    for record in kept:
        if want := wants.get(record.id):
            record.inputs = made[want]
    return kept, surplus


async def _skipped_by_design(db: StoreConnection, owner: int) -> dict[int, Result]:
    """If all of a job's steps that ran have completed, those that were skipped give None."""
    d = db.dialect
    where = d.by_column(d.step, "owner", "step_owner")
    skipped = dict(map(tuple, await rows.select(db, "j.id, j.skipped", where, [owner])))
    ran = [id for id in skipped if not skipped[id]]
    completed = await rows.select(db, "j.id", d.by_ids(d.history), ran, "AND j.state = 'completed'")
    return {id: _NOTHING for id in skipped if skipped[id]} if len(completed) == len(ran) else {}


async def outputs_of(db: StoreConnection, workflow: int) -> tuple[Refs, Outputs]:
    """A completed workflow's stored results. Raises `KeyError` for a step that was deleted."""
    refs: Refs = msgspec.json.decode(await read.outputs(db, workflow))
    ids = set(_ids({"": refs}))
    results = await read_results(db, ids, LARGEST_INPUTS)
    await read_large(db, results, ids)
    skipped = {step.id for step in await rows.read_steps(db, ids - results.keys()) if step.skipped}

    def optional(ref: int) -> int:
        return -ref if ref in skipped else ref

    refs = list(map(optional, refs)) if isinstance(refs, list) else optional(refs)
    return refs, texts(refs, results)


def _ids(inputs: Mapping[str, Refs]) -> Iterator[int]:
    for refs in inputs.values():
        yield from filter(None, map(abs, refs if isinstance(refs, list) else [refs]))


async def read_results(db: StoreConnection, ids: Collection[int], size: int) -> dict[int, Result]:
    """Read the results of completed steps. One above its equal share of `size` is left unread."""
    d = db.dialect
    # The share is rounded to one of a few values, so that only a few statements are prepared.
    share = 16 ** min(((size // max(len(ids), 1)) | 1).bit_length() // 4, 4)
    columns = (
        f"j.id, {d.size('j.result')}, CASE WHEN {d.size('j.result')} <= {share} THEN j.result END"
    )
    found = await rows.select(db, columns, d.by_ids(d.history), ids, "AND j.state = 'completed'")
    return {id: Result(length, text if length else "null") for id, length, text in found}


async def read_large(db: StoreConnection, results: dict[int, Result], ids: Collection[int]) -> None:
    d = db.dialect
    unread = [id for id in sorted(ids) if id in results and results[id].text is None]
    for part in list(batches(unread, lambda id: min(results[id].size // 8, MOST_CHARACTERS))):
        select = f"SELECT j.id, j.result FROM {d.by_ids(d.history)}"
        for id, text in await db.execute(select, {"ids": d.pack_ids(part)}):
            results[id] = Result(len(text or ""), text or "null")


def texts(refs: Refs, results: Mapping[int, Result]) -> Outputs:
    """Raises `KeyError` for a step that is needed and has no result."""

    def text(ref: int) -> str:
        found = results.get(abs(ref))
        if ref > 0 and not (found and found.text):
            raise KeyError(ref)
        return (found and found.text) or "null"

    return [text(ref) if ref else None for ref in refs] if isinstance(refs, list) else text(refs)


def _inputs(
    wanted: Mapping[str, Refs], results: Mapping[int, Result], size: int, continued: bool
) -> Inputs:
    if size > LARGEST_INPUTS:
        problem = (
            f"The outputs that it takes come to {size:,} bytes, and the limit is "
            f"{LARGEST_INPUTS:,}. Have its parents store their data and return references."
        )
        return Inputs({}, continued=continued, problem=problem)
    try:
        outputs = {name: texts(refs, results) for name, refs in wanted.items()}
    except KeyError as missing:
        return Inputs({}, continued=continued, problem=f"The output of job {missing} is gone.")
    stored = (results[id].text or "" for id in _ids(wanted) if id in results)
    codecs = {split(text[:200])[0] for text in stored if text[:10] in CODEC_PREFIXES}
    return Inputs(outputs, size, tuple(sorted(codecs)), continued)


async def _with_cause(db: StoreConnection, job: int, inputs: Inputs) -> Inputs:
    """A continued job with no result fails or is cancelled, as the steps that it added did."""
    d = db.dialect
    owned = await rows.select(db, "j.id", d.by_column(d.step, "owner", "step_owner"), [job])
    ids, rest = [row[0] for row in owned], "AND j.state <> 'completed'"
    ended = await rows.select(db, "j.id, j.state", d.by_ids(d.history), ids, rest)
    failed = min((id for id, state in ended if state == "failed"), default=None)
    if failed and (cause := await records.get(db, failed)):
        error = "".join(f": {each}" for each in read_errors(cause)[-1:])
        problem = f"job {failed} ({cause.task or cause.queue}) failed{error}"
        return Inputs({}, continued=True, problem=problem)
    return Inputs({}, continued=True, cancelled=True) if ended else inputs
