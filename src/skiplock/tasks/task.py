"""Tasks: functions that can be enqueued."""

from collections.abc import Callable, Coroutine, Mapping
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, Unpack

import msgspec

from skiplock.client.client import Client
from skiplock.client.handle import Handle, job_id
from skiplock.errors import MisplacedOutput
from skiplock.model.call import Call, Placement, take_outputs
from skiplock.model.coroutines import finish_now
from skiplock.model.durable.context import durable_function
from skiplock.model.key_functions import CallArguments
from skiplock.model.options import USING_CHECKS, JobOptions
from skiplock.tasks.definition import TaskDefinition

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)


class Enqueuer(Generic[P, R_co]):
    """A task together with options for its jobs, as `using` returns it."""

    def __init__(
        self, definition: TaskDefinition, client: Callable[[], Client], placement: Placement
    ) -> None:
        self._definition = definition
        self._client = client
        self._placement = placement

    def using(self, **options: Unpack[JobOptions]) -> "Enqueuer[P, R_co]":
        """Set options for the jobs, separately from the task's arguments.

        Args:
            **options: The jobs' options, such as `delay`, `priority`, `queue`, `unique` and
                `connection`. `JobOptions` lists them all.

        Returns:
            A new enqueuer with these options added. The original is not changed.

        Raises:
            InvalidOption: An option is unknown or invalid, or conflicts with another.
        """
        placement = self._placement.using(self._definition.title, options, USING_CHECKS)
        if placement.keyed:
            self._definition.check_keys(placement.given)
        return Enqueuer(self._definition, self._client, placement)

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R_co]:
        """Check and encode a call of the task, without any I/O.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Returns:
            A call for `enqueue_many`, a sink, a workflow or a schedule.

        Raises:
            InvalidPayload: The arguments do not fit the task's signature, or cannot be stored.
            InvalidOption: `using` was given a `connection`, or a key or a cost is invalid.
        """
        self._placement.refuse_connection()
        return self._call(args, kwargs)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R_co]:
        """Store a job that calls the task with these arguments.

        The job is durable on return or, in a transaction, once that commits. Give options,
        including `connection`, to `using`.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Returns:
            The job's handle. For a duplicate, the existing job's handle, with `created` False.

        Raises:
            InvalidPayload: The arguments do not fit the task's signature, or cannot be stored.
            InvalidOption: An argument is another call's output, or a key or a cost is invalid.
            UsageError: The task's router is not in an app, or the `connection` cannot be used.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        client, call = self._client(), self._call(args, kwargs)
        job, connection = client.pipeline.job(call), self._placement.connection
        return Handle.of(client, client.enqueue(job, connection), call._result, job, connection)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Handle[R_co]:
        """Store a job that calls the task with these arguments.

        The job is durable on return or, in a transaction, once that commits. Give options,
        including `connection`, to `using`.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Returns:
            The job's handle. For a duplicate, the existing job's handle, with `created` False.

        Raises:
            InvalidPayload: The arguments do not fit the task's signature, or cannot be stored.
            InvalidOption: An argument is another call's output, or a key or a cost is invalid.
            UsageError: The task's router is not in an app, or the `connection` cannot be used.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        client, call = self._client(), self._call(args, kwargs)
        job, connection = (
            await client.as_caller(client.pipeline.job, call),
            self._placement.connection,
        )
        stored = await client.aenqueue(job, connection)
        return Handle.of(client, stored, call._result, job, connection)

    def step(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """In a durable function, run the task here, and record its result before returning it.

        A replay returns the recorded result and does not run the task. The step has the task's
        retries and timeout, and an idempotency key of its own. The writes of its `Transaction`
        commit with its record. `using` can give it a `key`, `retry`, `timeout`, `on_timeout` and
        `secret`.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Returns:
            The task's result.

        Raises:
            StepFailed: The step has failed permanently.
            InvalidPayload: The arguments do not fit the task's signature, or cannot be stored.
            InvalidOption: The task has limits, is durable or needs a child process, so use
                `job.join`. Or `using` was given an option that a step cannot have.
            UsageError: This is not a durable function's own code.
        """
        function = durable_function("step", is_async=False)
        return finish_now(function.step(self._definition, self._placement, args, kwargs))  # type: ignore[no-any-return]

    async def astep(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """In a durable function, run the task here, and record its result before returning it.

        A replay returns the recorded result and does not run the task. The step has the task's
        retries and timeout, and an idempotency key of its own. The writes of its `Transaction`
        commit with its record. `using` can give it a `key`, `retry`, `timeout`, `on_timeout` and
        `secret`.

        Args:
            *args: The task's positional arguments.
            **kwargs: The task's keyword arguments.

        Returns:
            The task's result.

        Raises:
            StepFailed: The step has failed permanently.
            InvalidPayload: The arguments do not fit the task's signature, or cannot be stored.
            InvalidOption: The task has limits, is durable or needs a child process, so use
                `job.join`. Or `using` was given an option that a step cannot have.
            UsageError: This is not a durable function's own code.
        """
        function = durable_function("astep", is_async=True)
        return await function.step(self._definition, self._placement, args, kwargs)  # type: ignore[no-any-return]

    def _call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call[R_co]:
        definition, placement = self._definition, self._placement
        arguments = definition.arguments
        bound, shape, links = arguments.bind(args, kwargs), arguments.shape, None
        try:
            payload = shape.encode(bound)
        except MisplacedOutput:  # Looking for outputs first would slow down ordinary calls.
            placement.refuse_unique(definition.title)
            shape = arguments.partial_shape
            rest, links = take_outputs(msgspec.structs.asdict(bound))
            payload = shape.encode(shape.annotation(**rest))
        if placement.keyed:
            content = CallArguments(definition.function, args, kwargs)
            deferred = definition.functions_of(links.inputs) if links else ()
            job = placement.keyed_job(definition.title, definition.name, payload, content, deferred)
        else:
            job = placement.job(definition.name, payload)
        if placement.queue == definition.queue:
            return Call(job, shape, definition.result, links)
        return Call(job, shape, definition.result, links, placement.given)


class _Declared(Enqueuer[P, R_co]):
    def __init__(self, definition: TaskDefinition, client: Callable[[], Client]) -> None:
        super().__init__(definition, client, Placement(definition.place))
        update_wrapper(self, definition.function, updated=())  # type: ignore[arg-type]
        self.name = definition.name
        self.queue = definition.queue

    def __repr__(self) -> str:
        return f"<Task {self.name!r} queue={self.queue!r}>"

    def handle(self, id: int) -> Handle[R_co]:
        """Make a handle for a job of this task from its id, without any I/O.

        Args:
            id: The job's id. On pgmq, the job must be in the task's own queue.

        Returns:
            A handle with the type of the task's result.

        Raises:
            InvalidOption: `id` is not a positive integer.
            UsageError: The task's router is not in an app.
        """
        client = self._client()
        source = client.sources.of(self.queue)
        return Handle(client, job_id("id", id), self._definition.result, source)


class Task(_Declared[P, R_co]):
    """A plain function that can be enqueued. Calling it runs the function directly, with no job.

    Attributes:
        name: The name by which jobs refer to the task.
        queue: The task's default queue.
    """

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co:
        return self._definition.function(*args, **kwargs)  # type: ignore[no-any-return]


class AsyncTask(_Declared[P, R_co]):
    """An `async def` that can be enqueued. Awaiting a call runs the function, with no job.

    Attributes:
        name: The name by which jobs refer to the task.
        queue: The task's default queue.
    """

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, R_co]:
        return self._definition.function(*args, **kwargs)  # type: ignore[no-any-return]
