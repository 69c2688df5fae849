"""Sends a signal whose value a user has typed as JSON, with or without the app's code."""

import msgspec

from skiplock.app import Skiplock
from skiplock.client.signal import DEFAULT_LIFETIME, Signal
from skiplock.errors import CodecError, InvalidOption, UsageError
from skiplock.model import validation
from skiplock.model.durable.waits import Wait
from skiplock.model.record import Record
from skiplock.model.redaction import HIDDEN
from skiplock.model.serialization import Shape
from skiplock.monitor.durable import reading
from skiplock.monitor.making import check_numbers
from skiplock.monitor.words import listed
from skiplock.store import manifests

UNCHECKED = "The value was not checked against the signal's type, which needs the app's code."
_USE_CODE = "Use --app, or a board that is mounted in the application."


def name_of(title: str) -> str:
    return title.removeprefix("signal ")


def send(jobs: Skiplock, name: str, key: str, text: str) -> bool:
    """Return whether the value was checked against the signal's declaration."""
    registry = jobs._registry
    if name not in registry.signals and (registry.signals or registry.definitions):
        hint = validation.did_you_mean(name, registry.signals)
        raise InvalidOption(f"The app declares no signal {name!r}.{hint}")
    if HIDDEN in key:
        raise InvalidOption(
            f"The key has {HIDDEN} in it, so no job waits for it. To send a signal with the key "
            "that a job waits for, use `skiplock jobs signal ID`."
        )
    return _send(jobs, validation.name("signal", name), key, text)


def send_to(jobs: Skiplock, job: Record, wait: Wait, text: str) -> bool:
    """Send the signal of a wait, with its stored key. The key that is shown may be redacted."""
    name, client = name_of(wait.title), jobs._database
    if client.run(reading.sent_among, [wait]):
        raise UsageError(f"The signal {name} has already been sent, and job {job.id} will get it.")
    try:
        key = msgspec.json.decode(client.codebook.decode(wait.detail or ""))["key"]
    except CodecError:
        raise UsageError(f"The key that job {job.id} waits for is encrypted. {_USE_CODE}") from None
    return _send(jobs, name, key, text)


def chosen(job: Record, waits: list[Wait], name: str | None, slot: int | None) -> Wait:
    """Return the only wait for a signal that has this name and slot, where those are given."""
    found = [
        wait
        for its_slot, wait in enumerate(waits)
        if wait.kind == "signal"
        and name in (None, name_of(wait.title))
        and slot in (None, its_slot)
    ]
    if not found:
        raise UsageError(
            f"Job {job.id} is not parked for {f'the signal {name}' if name else 'a signal'}."
        )
    if len({wait.address for wait in found}) > 1:
        names = listed(sorted({name_of(wait.title) for wait in found}))
        raise UsageError(
            f"Job {job.id} waits for {len(found):,} signals ({names}). Choose one with --name, "
            "or give its key to `skiplock signal`."
        )
    return found[0]


def _send(jobs: Skiplock, name: str, key: str, text: str) -> bool:
    registry, client = jobs._registry, jobs._database
    if declared := registry.signals.get(name):
        shape, lifetime = declared._shape, declared._lifetime
    else:
        _refuse_if_encrypted(jobs)
        shape, lifetime = Shape(f"signal {name!r}: the value", object), DEFAULT_LIFETIME
    value = shape.decode(text)
    check_numbers(text, shape.encode(value))
    # The declared signal would use the app's own connections, which create tables and queues.
    Signal[object](name, shape, lifetime, (), registry.signal_codec, lambda: client).send(
        key, value
    )
    return declared is not None


def _refuse_if_encrypted(jobs: Skiplock) -> None:
    """Any job may receive a signal, and manifests do not say which tasks are durable."""
    known = jobs._database.run(manifests.read_fleet).stored.values()
    if not known:
        raise UsageError(
            f"No worker has yet said whether this app encrypts its signals. {_USE_CODE}"
        )
    if any(e.encrypted or any("codec" in task.needs for task in e.tasks) for e in known):
        raise UsageError(
            f"This app encrypts some jobs, so a signal may need its key too. {_USE_CODE}"
        )
