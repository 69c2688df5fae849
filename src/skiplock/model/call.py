"""Calls: jobs that are checked and encoded, but not stored yet."""

from collections.abc import Collection, Iterable, Mapping
from itertools import islice
from types import MappingProxyType
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar

import msgspec

from skiplock.errors import InvalidOption, MisplacedOutput, UsageError
from skiplock.model import limiters, validation
from skiplock.model.key_functions import Content, Data, group_of
from skiplock.model.limiters import PENDING, PENDING_GROUP, StoredUses
from skiplock.model.options import (
    JOB_CHECKS,
    SendOptions,
    all_secret,
    check_together,
    dump_options,
    policy_part,
    timing_part,
)
from skiplock.model.record import ArgumentsKey, NewJob, Origin, UniqueKey
from skiplock.model.serialization import ANY, Placeholder, Shape, shape_for_value
from skiplock.model.unique import KeyFunction, Unique, digest
from skiplock.model.validation import Check, refuse
from skiplock.model.workflows.graph import MOST_STEPS
from skiplock.model.workflows.inputs import WHOLE

R_co = TypeVar("R_co", covariant=True)


def unique_step(owner: str) -> InvalidOption:
    return InvalidOption(
        f"{owner}: a step cannot have a unique key, since a duplicate would be a job outside the "
        "workflow. Give it unique=False, or have a unique job continue as the workflow."
    )


class Placement:
    """A job's options, validated once and converted to the fields of its row."""

    __slots__ = ("_fields", "connection", "given", "keyed", "queue")

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        self.queue: str = given["queue"]
        self.connection: object = given.get("connection")
        unique = given.get("unique")
        self.keyed = any(map(given.get, ("unique", "group", "limiters", "key")))
        self._fields: tuple[Any, ...] = (
            given.get("priority", 0),
            dump_options(policy_part(given)),
            given.get("headers"),
            *timing_part({**given, "delay": unique.wait} if unique and unique.wait else given),
        )

    def using(
        self, owner: str, options: Mapping[str, Any], known: Mapping[str, Check] = JOB_CHECKS
    ) -> "Placement":
        given = validation.check_all(owner, options, known)
        if "delay" in given or "at" in given:
            given = {"delay": None, "at": None} | given
        if "secret" in given:
            given["secret"] = all_secret(self.given, given)
        if "limiters" in given:
            given["limiters"] = limiters.overlaid(self.given.get("limiters", ()), given["limiters"])
        given = {**self.given, **given}
        check_together(owner, given["queue"], given)
        return Placement(given)

    def job(self, task: str | None, payload: str) -> NewJob:
        return NewJob(self.queue, task, payload, *self._fields)

    def keyed_job(
        self,
        owner: str,
        task: str | None,
        payload: str,
        content: Content,
        deferred: Collection[KeyFunction] = (),
    ) -> NewJob:
        """The `deferred` functions need other calls' results, so a worker will call them."""
        if "key" in self.given:
            raise InvalidOption(
                f"{owner}: key is only for step(). To avoid duplicates, use unique."
            )
        job = self.job(task, payload)
        group, uses, pending = self.given.get("group"), self.given.get("limiters", ()), ""
        if deferred:
            later = [use for use in uses if any(f in deferred for f in use._functions().values())]
            uses = limiters.among(uses, limiters.names_of(uses) - limiters.names_of(later))
            pending = PENDING_GROUP if group in deferred else PENDING * bool(later)
        try:
            job.group_key = None if pending == PENDING_GROUP else group_of(owner, group, content)
            if uses or pending:
                job.limiters = limiters.derive(owner, uses, content, StoredUses((), pending)).dump()
        except (AttributeError, TypeError, InvalidOption, UsageError) as error:
            if not any(sign in str(error) for sign in (_NO_VALUE, "<Output of", "'Output'")):
                raise
            raise InvalidOption(
                f"{owner}: a key or cost function that is given to one job cannot read another "
                "call's output. Declare the function on the task, or give the value itself."
            ) from error
        unique: Unique | None = self.given.get("unique")
        if unique:
            key: object = unique.key
            if callable(key):
                key = validation.key(f"{owner}: the unique key", content.give_to(key))
            elif key is None:
                key = [content.identity()]
            terms = unique.until, unique.replace, unique.max_wait
            kind = ArgumentsKey if unique._has_no_key else UniqueKey
            job.unique_key = kind(digest(self.queue, task, key), *terms)
            job.yields_key = job.unique_key.digest if unique.replace else None
        return job

    def refuse_unique(self, owner: str) -> None:
        if self.given.get("unique"):
            raise unique_step(owner)

    def refuse_connection(self) -> None:
        if self.connection is not None:
            raise InvalidOption("A call holds no connection: pass it to enqueue_many instead.")


class Call(msgspec.Struct, Generic[R_co], eq=False, gc=False):
    """A job that is validated and encoded, but not stored yet.

    `task.prepare(...)` and `jobs.prepare(...)` make calls. Pass them to `enqueue_many`, a sink or a
    schedule, or use them as the steps of a workflow. The type parameter is the result's type.
    """

    _job: NewJob
    _data: Shape
    _result: Shape
    _links: "Links | None" = None
    # The given options, which override its task's. None if it has the task's options already.
    _given: Mapping[str, Any] | None = None

    @property
    def output(self) -> R_co:
        """A placeholder for this call's result.

        Pass it to another call's `prepare`, alone or in a list. That call then waits for this one
        and gets its result, or is skipped if this one does not complete. A task can also return an
        output, to continue as a workflow. The placeholder has the result's type but no value, so
        any other use of it raises an error.
        """
        return Output(self, False)  # type: ignore[return-value]

    @property
    def output_or_none(self) -> R_co | None:
        """A placeholder for this call's result, or for None if this call does not complete.

        Use it like `output`. The call that receives it runs once this call has ended in any way.
        """
        return Output(self, True)  # type: ignore[return-value]

    def after(
        self,
        *others: "Call[Any] | Batch[Any]",
        when: Literal["completed", "failed", "finished"] = "completed",
    ) -> Self:
        """Make this call wait for other calls in a workflow, without taking their results.

        Args:
            *others: The calls or batches to wait for. A batch means its calls, not its callbacks.
            when: With "completed", this call runs if all of the others complete. With "failed", it
                runs once all have ended, if any did not complete. With "finished", it runs once all
                have ended in any way.

        Returns:
            This same call, which is changed in place.

        Raises:
            InvalidOption: An argument is not valid, `when="failed"` is given with no calls, or
                `when="failed"` is combined with another `when` on this call.
        """
        validation.one_of("completed", "failed", "finished")("after: when", when)
        for other in others:
            if not isinstance(other, Call | Batch):
                raise refuse("each of after", "a call or a Batch, as in after(*calls)", other)
        if when == "failed" and not others:
            raise InvalidOption("after: with no calls to wait for, there is no failure to follow.")
        links = self._links = self._links or Links({}, [])
        if links.after and links.on_failure != (when == "failed"):
            raise InvalidOption("after: a call that waits for a failure can wait for nothing else.")
        links.on_failure = when == "failed"
        links.after += [Output(other, when != "completed") for other in others]
        return self

    @property
    def queue(self) -> str:
        """The job's queue. It is empty for published data, whose subscriptions give the queues."""
        return "" if self.topic else self._job.queue

    @property
    def task(self) -> str | None:
        """The task's name, or None for data that is sent to a queue."""
        return self._job.task

    @property
    def topic(self) -> str | None:
        """The topic that the data is published to, or None if it is not published."""
        return self._job.origin and Origin.load(self._job.origin).topic

    @property
    def headers(self) -> Mapping[str, str]:
        """The job's headers, as a read-only mapping."""
        return MappingProxyType(msgspec.json.decode(self._job.headers or "{}"))

    def __repr__(self) -> str:
        return f"<Call task={self._job.task!r} queue={self._job.queue!r}>"


class Batch(Generic[R_co]):
    """A group of calls for `enqueue_workflow`, with callbacks that run once all have ended.

    A batch with no calls succeeds at once.

    Args:
        calls: Calls from `prepare(...)`.
        on_success: A call to run if all of the calls complete.
        on_failure: A call to run if any of the calls does not complete.
        on_finish: A call to run in either case.

    Raises:
        InvalidOption: An item or a callback is not a call, or one call is given as two callbacks.
    """

    def __init__(
        self,
        calls: Iterable[Call[R_co]],
        *,
        on_success: Call[Any] | None = None,
        on_failure: Call[Any] | None = None,
        on_finish: Call[Any] | None = None,
    ) -> None:
        if not isinstance(calls, Iterable):
            raise refuse("a workflow or a Batch", "made of calls from prepare(...)", calls)
        self.calls = list(islice(calls, MOST_STEPS + 1))
        given = {"completed": on_success, "failed": on_failure, "finished": on_finish}
        self._callbacks = {when: call for when, call in given.items() if call is not None}
        for call in (*self.calls, *self._callbacks.values()):
            if isinstance(call, Batch):
                raise InvalidOption("To join batches, have one call come .after(...) all of them.")
            if not isinstance(call, Call):
                raise refuse("each call of a workflow", "from prepare(...)", call)
        if len(set(self._callbacks.values())) < len(self._callbacks):
            raise InvalidOption("Batch: a call can be only one of its callbacks. See on_finish.")

    def __repr__(self) -> str:
        return f"<Batch of {len(self.calls)}>"

    @property
    def output(self) -> list[R_co]:
        """A placeholder for the list of the calls' results, in order.

        Use it like `Call.output`, but not inside another list. The call that receives it is skipped
        unless all of the batch's calls complete.
        """
        return Output(self, False)  # type: ignore[return-value]

    @property
    def output_or_none(self) -> list[R_co | None]:
        """A placeholder for the list of results, with None for each call that did not complete.

        The call that receives it runs once all of the batch's calls have ended in any way.
        """
        return Output(self, True)  # type: ignore[return-value]


def check_calls(calls: Iterable[Call[R_co]]) -> list[Call[R_co]]:
    """Validate the calls that `enqueue_many` was given, and return them as a list."""
    if isinstance(calls, Batch):
        raise InvalidOption("A Batch goes to enqueue_workflow.")
    calls = list(calls)
    for call in calls:
        if not isinstance(call, Call):
            raise InvalidOption(f"enqueue_many takes calls from prepare(...), got {call!r}.")
    return calls


class Output(Placeholder):
    """A placeholder for a result. It is typed as the result, so any use as a value must raise."""

    __slots__ = ("_is_optional", "_of")

    def __init__(self, of: Call[Any] | Batch[Any], is_optional: bool) -> None:
        self._of = of
        self._is_optional = is_optional

    def __repr__(self) -> str:
        return f"<Output of {self._of!r}>"

    def _refuse(self, *args: object) -> NoReturn:
        raise UsageError(f"{self!r} {_NO_VALUE}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: an output {_NO_VALUE}")

    __hash__ = object.__hash__
    __eq__ = __bool__ = __str__ = __format__ = __iter__ = __len__ = __getitem__ = _refuse


_NO_VALUE = "has no value until its job has run. Pass it whole to a task that works on it."


class Links(msgspec.Struct):
    """What a call depends on. In a list of inputs, None is an item that is stored with the call."""

    inputs: dict[str, Output | list[Output | None]]
    after: list[Output]
    on_failure: bool = False


def take_outputs(values: Mapping[str, Any]) -> tuple[dict[str, Any], Links]:
    """Separate the values that can be stored now from the outputs among them."""
    rest, links = {}, Links({}, [])
    for name, value in values.items():
        if isinstance(value, Output):
            links.inputs[name] = value
        elif isinstance(value, list | tuple) and Output in set(map(type, value)):
            links.inputs[name] = [item if type(item) is Output else None for item in value]
            if given := [item for item in value if type(item) is not Output]:
                rest[name] = given if isinstance(value, list) else tuple(given)
        else:
            rest[name] = value
    return rest, links


def data_call(
    owner: str, queue: str, task: str | None, data: object, options: SendOptions
) -> Call[Any]:
    """Make the call that sends data to a queue or a task by name."""
    placement = Placement({"queue": queue}).using(owner, options)
    placement.refuse_connection()
    links = None
    try:
        payload = (shape := ANY if type(data) is Output else shape_for_value(data)).encode(data)
    except MisplacedOutput:
        placement.refuse_unique(owner)
        by_name = isinstance(data, dict) and WHOLE not in data
        rest, links = take_outputs(data if isinstance(data, dict) and by_name else {WHOLE: data})
        payload = (shape := ANY).encode(rest if by_name else rest.get(WHOLE))
    if placement.keyed:
        job = placement.keyed_job(owner, task, payload, Data(data, for_task=task is not None))
        given = {**placement.given, "bare_key": not isinstance(options.get("unique"), Unique)}
        return Call(job, shape, ANY, links, given)
    return Call(placement.job(task, payload), shape, ANY, links, placement.given)
