"""`Signal`: a typed message to a durable function, addressed by a key."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from skiplock.client.client import Client
from skiplock.codecs import Codec
from skiplock.model import validation
from skiplock.model.coroutines import finish_now
from skiplock.model.durable.context import durable_function, refuse_in_function
from skiplock.model.durable.waits import signal_digest
from skiplock.model.serialization import Shape
from skiplock.model.unique import Key
from skiplock.model.validation import Duration
from skiplock.store.durable import signals

T = TypeVar("T")

DEFAULT_LIFETIME = 30 * 86400.0


class Signal(Generic[T]):
    """A typed message that durable functions wait for. `jobs.signal` declares one.

    Attributes:
        name: The signal's name.
    """

    def __init__(
        self,
        name: str,
        shape: Shape,
        lifetime: float,
        secret: tuple[str, ...],
        codec: Callable[[], Codec | None],
        client: Callable[[], Client],
    ) -> None:
        self.name = name
        self._shape, self._lifetime, self._secret = shape, lifetime, secret
        self._codec, self._client = codec, client

    def __repr__(self) -> str:
        return f"<Signal {self.name!r}>"

    def send(self, key: Key, value: T, *, connection: object = None) -> None:
        """Send a value to the durable function that receives this signal with the same key.

        The value is kept until it is received or expires, so the job need not be waiting yet, or
        even exist. Each value is received once, and those of one key come in order.

        Args:
            key: What the signal is about, such as an order's id: a string, an integer, a UUID, a
                date or a tuple of these. 42 and "42" are the same key.
            value: A value of the signal's type.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Raises:
            InvalidOption: `key` is not valid.
            InvalidPayload: `value` does not fit the signal's type, or cannot be stored.
            UsageError: This is a durable function's own code, where a replay would send it again.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        self._client().change(connection, *self._sending(key, value, connection))

    async def asend(self, key: Key, value: T, *, connection: object = None) -> None:
        """Send a value to the durable function that receives this signal with the same key.

        The value is kept until it is received or expires, so the job need not be waiting yet, or
        even exist. Each value is received once, and those of one key come in order.

        Args:
            key: What the signal is about, such as an order's id: a string, an integer, a UUID, a
                date or a tuple of these. 42 and "42" are the same key.
            value: A value of the signal's type.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Raises:
            InvalidOption: `key` is not valid.
            InvalidPayload: `value` does not fit the signal's type, or cannot be stored.
            UsageError: This is a durable function's own code, where a replay would send it again.
            DatabaseError: The write failed. After `ConnectionLost`, it may still have been
                committed.
        """
        await self._client().achange(connection, *self._sending(key, value, connection))

    def receive(self, key: Key, *, timeout: Duration | None = None) -> T:
        """In a durable function, wait for the next value that is sent with this key.

        A long wait takes no slot. A replay returns the same value again, at once.

        Args:
            key: The key that the sender gives.
            timeout: The longest time to wait, as seconds or a `timedelta`. None waits without a
                limit.

        Returns:
            The value, with the signal's type.

        Raises:
            SignalTimeout: No value was sent in time.
            InvalidOption: `key` or `timeout` is not valid.
            InvalidPayload: The value does not fit the signal's type.
            UsageError: This is not a durable function's own code.
        """
        function = durable_function("receive", is_async=False)
        return finish_now(function.receive(self, *self._receiving(key, timeout)))  # type: ignore[no-any-return]

    async def areceive(self, key: Key, *, timeout: Duration | None = None) -> T:
        """In a durable function, wait for the next value that is sent with this key.

        A long wait takes no slot. A replay returns the same value again, at once.

        Args:
            key: The key that the sender gives.
            timeout: The longest time to wait, as seconds or a `timedelta`. None waits without a
                limit.

        Returns:
            The value, with the signal's type.

        Raises:
            SignalTimeout: No value was sent in time.
            InvalidOption: `key` or `timeout` is not valid.
            InvalidPayload: The value does not fit the signal's type.
            UsageError: This is not a durable function's own code.
        """
        function = durable_function("areceive", is_async=True)
        return await function.receive(self, *self._receiving(key, timeout))  # type: ignore[no-any-return]

    def _key(self, key: Key) -> str:
        return validation.key(f"signal {self.name!r}: the key", key)

    def _receiving(self, key: Key, timeout: Duration | None) -> tuple[str, float | None]:
        return self._key(key), validation.optional(validation.duration)("timeout", timeout)

    def _sending(self, key: Key, value: T, connection: object) -> tuple[Any, ...]:
        refuse_in_function("send this signal")
        client, digest = self._client(), signal_digest(self.name, self._key(key))
        stored = client.codebook.encode_with(self._codec(), self._shape.encode(value), self._shape)
        # After a commit of our own, `change` notifies the workers.
        notification = None if client.chosen(connection) is None else client.notification("")
        return signals.send, digest, stored, self._lifetime, notification
