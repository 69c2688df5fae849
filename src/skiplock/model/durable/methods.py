"""The methods of a `Job` that only a durable function can call."""

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar, overload
from uuid import UUID

from skiplock.model import validation
from skiplock.model.coroutines import finish_now
from skiplock.model.durable.context import durable_function
from skiplock.model.unique import Key
from skiplock.model.validation import Duration

if TYPE_CHECKING:
    from skiplock.model.call import Batch, Call

T = TypeVar("T")

_key = validation.optional(validation.key)


def _sleeping(time: Duration | datetime) -> tuple[float | None, float | None]:
    if isinstance(time, datetime):
        return None, validation.instant("sleep: time", time)
    return validation.duration("sleep: time", time), None


class DurableMethods:
    __slots__ = ()

    def sleep(self, time: Duration | datetime, *, key: Key | None = None) -> None:
        """In a durable function, wait for a time. A long sleep takes no slot, and survives a crash.

        Args:
            time: How long to sleep, as seconds or a `timedelta`, or a `datetime` with a time zone
                to sleep until.
            key: A name by which a replay finds this sleep, instead of by its length.

        Raises:
            InvalidOption: `time` or `key` is not valid.
            UsageError: This is not a durable function's own code.
        """
        function = durable_function("sleep", is_async=False)
        finish_now(function.sleep(*_sleeping(time), _key("sleep: key", key)))

    async def asleep(self, time: Duration | datetime, *, key: Key | None = None) -> None:
        """In a durable function, wait for a time. A long sleep takes no slot, and survives a crash.

        Args:
            time: How long to sleep, as seconds or a `timedelta`, or a `datetime` with a time zone
                to sleep until.
            key: A name by which a replay finds this sleep, instead of by its length.

        Raises:
            InvalidOption: `time` or `key` is not valid.
            UsageError: This is not a durable function's own code.
        """
        function = durable_function("asleep", is_async=True)
        await function.sleep(*_sleeping(time), _key("sleep: key", key))

    @overload
    def join(self, calls: "Call[T]", *, key: Key | None = None) -> T: ...
    @overload
    def join(self, calls: "Batch[T] | Iterable[Call[T]]", *, key: Key | None = None) -> list[T]: ...
    def join(self, calls: Any, *, key: Key | None = None) -> Any:
        """In a durable function, run calls as jobs of their own, and wait until all have ended.

        The jobs are enqueued once, as a workflow, however often the function is replayed. They are
        cancelled if this job fails or is cancelled.

        Args:
            calls: A call from `prepare`, several calls, or a `Batch`.
            key: A name by which a replay finds this join, instead of by its calls.

        Returns:
            The call's result, or a list of the calls' results in order.

        Raises:
            StepFailed: One of the jobs failed or was cancelled, or the results are too large.
            InvalidOption: A call cannot be a step of a workflow.
            UsageError: This is not a durable function's own code.
        """
        function = durable_function("join", is_async=False)
        return finish_now(function.join(calls, _key("join: key", key)))

    @overload
    async def ajoin(self, calls: "Call[T]", *, key: Key | None = None) -> T: ...
    @overload
    async def ajoin(
        self, calls: "Batch[T] | Iterable[Call[T]]", *, key: Key | None = None
    ) -> list[T]: ...
    async def ajoin(self, calls: Any, *, key: Key | None = None) -> Any:
        """In a durable function, run calls as jobs of their own, and wait until all have ended.

        The jobs are enqueued once, as a workflow, however often the function is replayed. They are
        cancelled if this job fails or is cancelled.

        Args:
            calls: A call from `prepare`, several calls, or a `Batch`.
            key: A name by which a replay finds this join, instead of by its calls.

        Returns:
            The call's result, or a list of the calls' results in order.

        Raises:
            StepFailed: One of the jobs failed or was cancelled, or the results are too large.
            InvalidOption: A call cannot be a step of a workflow.
            UsageError: This is not a durable function's own code.
        """
        return await durable_function("ajoin", is_async=True).join(calls, _key("join: key", key))

    def on_failure(self, call: "Call[Any]", *, key: Key | None = None) -> None:
        """In a durable function, add a call that runs if the job fails for good or is cancelled.

        Such calls run as ordinary jobs, one at a time and the last first. The job cannot be retried
        afterwards. This does no I/O, and the call is stored before the next step starts.

        Args:
            call: A call from `prepare`, such as `refund.prepare(order.id)`.
            key: A name by which a replay finds this call, instead of by its arguments.

        Raises:
            InvalidOption: `call` is not a call, has a unique key or depends on other calls.
            UsageError: This is not a durable function's own code.
        """
        durable_function("on_failure").on_failure(call, _key("on_failure: key", key))

    def now(self, *, key: Key | None = None) -> datetime:
        """In a durable function, get the current time. A replay gets the same time again.

        Args:
            key: A name by which a replay finds this time, instead of by counting the calls.

        Returns:
            The time on the database's clock, in UTC.

        Raises:
            UsageError: This is not a durable function's own code.
        """
        return durable_function("now").now(_key("now: key", key))

    def uuid(self, *, key: Key | None = None) -> UUID:
        """In a durable function, make a random UUID. A replay gets the same UUID again.

        Args:
            key: A name by which a replay finds this UUID, instead of by counting the calls.

        Returns:
            A version 4 UUID.

        Raises:
            UsageError: This is not a durable function's own code.
        """
        return durable_function("uuid").uuid(_key("uuid: key", key))
