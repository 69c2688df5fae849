"""Decodes and redacts the values in a job's records and waits. Nothing is decrypted."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from skiplock.errors import InvalidOption, InvalidPayload, MissingCodec
from skiplock.model.durable.records import COMPENSATION, DurableRecord
from skiplock.model.durable.waits import Wait
from skiplock.model.job import AttemptError, decrypt_error, secrets_of
from skiplock.model.options import all_secret, load_options
from skiplock.model.record import NewJob, Record
from skiplock.model.redaction import EVERYTHING, Secrets
from skiplock.monitor.durable.reading import RecordBounds
from skiplock.monitor.shown import KEYLESS, Censor, Value, redacted
from skiplock.store.workflows.step_inputs import has_inputs

_ALL_HIDDEN = Secrets({EVERYTHING})


class RecordCensor:
    """Values pass from call to call, so what is secret in one is hidden in all that are shown.

    `decode` every value before you `redact` any, since decoding learns the secrets.
    """

    def __init__(
        self,
        censor: Censor,
        job: Record,
        parts: Sequence[DurableRecord | Wait],
        bounds: RecordBounds,
        *,
        whole: bool,
    ) -> None:
        marks = {(part.title, part.secret): set[str]() for part in parts}
        for (title, secret), names in marks.items():
            names.update(_listed(secret), *map(censor.marks_of_task, _tasks_in(title or "")))
        for part in parts:
            marks[part.title, part.secret].update(_given_to(part))
        # A call whose every value is secret must not hide the values of the other calls.
        self._hidden = {title for (title, _), names in marks.items() if EVERYTHING in names}
        by_name = set[str]().union(*marks.values()) - {EVERYTHING}
        self._secrets = secrets_of([job], KEYLESS, censor.marked(job) | by_name)
        # Without the job's data, we cannot know which texts are secret.
        self._lacks_data = not job.payload or (has_inputs(job) and not job.inputs)
        self._whole, self._largest = whole, bounds.value_bytes
        # Values may be compressed, so the bounds of the read do not bound what is decoded.
        self._room = 3 * bounds.total_bytes

    def decode(self, title: str | None, stored: str | None, *, is_list: bool = False) -> Value:
        """With `is_list`, `stored` is a JSON list of which each item has its own stored form."""
        if stored == "" or self._lacks_data or self._room <= 0:
            return Value(withheld="large")
        values, size = [], 0
        try:
            raws = msgspec.json.decode(stored or "[]", type=list[msgspec.Raw]) if is_list else None
            for each in [stored or "null"] if raws is None else map(bytes, raws):
                size += len(text := KEYLESS.decode(each))
                self._room -= len(text)
                if size > self._largest:
                    return Value(withheld="large")
                values.append(msgspec.json.decode(text))
        except MissingCodec:
            return Value(withheld="encrypted")
        except (InvalidPayload, msgspec.DecodeError, UnicodeError, RecursionError):
            return Value(withheld="unreadable")
        value = values if is_list else values[0]
        self._secrets.learn({"secret": value} if title in self._hidden else value)
        return Value(value)

    def redact(self, title: str | None, value: Value) -> Value:
        secrets = _ALL_HIDDEN if title in self._hidden else self._secrets
        return value if value.withheld else redacted(value.json, secrets, whole=self._whole)

    def mask(self, text: str) -> str:
        return self._secrets.mask(text)

    def error(self, stored: AttemptError) -> AttemptError:
        if self._lacks_data:
            return replace(stored, message="", traceback="")
        error = decrypt_error(stored, KEYLESS)
        return replace(
            error, message=self.mask(error.message), traceback=self.mask(error.traceback)
        )


def _tasks_in(title: str) -> list[str]:
    kind, _, names = title.partition(" ")
    return names.split(", ") if kind in ("step", "join", "on_failure") else []


def _listed(secret: str | None) -> Collection[str]:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(secret or "[]", type=list[str])
    return [EVERYTHING]


def _given_to(part: DurableRecord | Wait) -> Collection[str]:
    """The names that `using(secret=...)` has marked in a compensation."""
    if not (isinstance(part, DurableRecord) and part.kind == COMPENSATION):
        return ()
    with suppress(msgspec.DecodeError, InvalidOption):
        return all_secret(load_options(msgspec.json.decode(part.value or "", type=NewJob).options))
    return [EVERYTHING]
