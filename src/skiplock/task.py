"""Tasks, and the calls that are made from them."""

from collections.abc import Callable, Coroutine, Mapping
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, Unpack

import msgspec

from skiplock import checks
from skiplock.client import Client
from skiplock.codecs import Codec
from skiplock.definition import TaskDefinition
from skiplock.errors import InvalidOption
from skiplock.handle import Handle, job_id
from skiplock.job import NewJob
from skiplock.options import JOB_CHECKS, JobOptions, dump_policy

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class Placement:
    """A job's options, checked once, in the form that its row takes."""

    __slots__ = ("_fields", "connection", "given", "queue")

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        self.queue: str = given["queue"]
        self.connection: object = given.get("connection")
        self._fields = (
            given.get("priority", 0),
            dump_policy(given),
            given.get("headers"),
            given.get("delay") or None,
            given.get("at"),
        )

    def using(self, owner: str, options: Mapping[str, Any]) -> "Placement":
        given = checks.check_all(owner, options, JOB_CHECKS)
        if "delay" in given and "at" in given:
            raise InvalidOption(f"{owner}: give delay or at, not both.")
        if "delay" in given or "at" in given:
            given = {"delay": None, "at": None} | given
        return Placement({**self.given, **given})

    def job(self, task: str | None, payload: str) -> NewJob:
        return NewJob(self.queue, task, payload, *self._fields)

    def refuse_connection(self) -> None:
        if self.connection is not None:
            raise InvalidOption("A call holds no connection: pass it to enqueue_many instead.")


class Call(msgspec.Struct, Generic[R_co], eq=False, gc=False):
    """A job that is checked and encoded, but not stored yet."""

    _job: NewJob
    _codec: Codec

    def __repr__(self) -> str:
        return f"<Call task={self._job.task!r} queue={self._job.queue!r}>"


class Enqueuer(Generic[P, R_co]):
    """A task with options for the jobs that it makes."""

    def __init__(
        self, definition: TaskDefinition, client: Callable[[], Client], placement: Placement
    ) -> None:
        self._definition = definition
        self._client = client
        self._placement = placement

    def using(self, **options: Unpack[JobOptions]) -> "Enqueuer[P, R_co]":
        """The same task with other options. They are kept apart from its arguments."""
        placement = self._placement.using(self._definition.title, options)
        return Enqueuer(self._definition, self._client, placement)

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R_co]:
        """Make a call for `enqueue_many`, without any I/O."""
        self._placement.refuse_connection()
        return Call(self._job(args, kwargs), self._definition.result)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R_co]:
        """Store a job. It is durable on return, or with a `connection`, once that commits."""
        client, codec = self._client(), self._definition.result
        job, connection = self._job(args, kwargs), self._placement.connection
        return Handle.of(client, client.enqueue(job, connection), codec, job, connection)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R_co]:
        client, codec = self._client(), self._definition.result
        job, connection = self._job(args, kwargs), self._placement.connection
        return Handle.of(client, await client.aenqueue(job, connection), codec, job, connection)

    def _job(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> NewJob:
        definition = self._definition
        return self._placement.job(definition.name, definition.arguments.encode(args, kwargs))


class _Declared(Enqueuer[P, R_co]):
    def __init__(self, definition: TaskDefinition, client: Callable[[], Client]) -> None:
        placement = Placement({"queue": definition.queue, "priority": definition.priority})
        super().__init__(definition, client, placement)
        update_wrapper(self, definition.function, updated=())  # type: ignore[arg-type]
        self.name = definition.name
        self.queue = definition.queue

    def __repr__(self) -> str:
        return f"<Task {self.name!r} queue={self.queue!r}>"

    def handle(self, id: int) -> Handle[R_co]:
        """A handle for a job of this task, from its id."""
        return Handle(self._client(), job_id("id", id), self._definition.result)


class Task(_Declared[P, R_co]):
    """A plain function that can be enqueued. Calling it runs it here and now."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        return self._definition.function(*args, **kwargs)  # type: ignore[no-any-return]


class AsyncTask(_Declared[P, R_co]):
    """An `async def` that can be enqueued. Awaiting a call runs it here and now."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R_co]:
        return self._definition.function(*args, **kwargs)  # type: ignore[no-any-return]
