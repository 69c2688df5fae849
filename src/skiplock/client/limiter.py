"""`Limiter`: reading and controlling one limiter, for all workers."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from skiplock.client.client import Client
from skiplock.model import validation
from skiplock.model.limiters import DeclaredLimiter, LimiterOptions, check_limits
from skiplock.model.unique import Key
from skiplock.model.validation import Duration
from skiplock.store.limits import limiters
from skiplock.store.metrics import limiter_use
from skiplock.store.metrics.limiter_use import LimiterStats


class Limiter(DeclaredLimiter):
    """A limit that any tasks and queues can share, from `Skiplock.limiter` or `Router.limiter`.

    In a `limiters` option, the limiter itself means a cost of 1 and no key. Changes are stored, so
    they apply to all workers. A handler's `Transaction` does not roll them back.

    Attributes:
        name: The limiter's name.
    """

    def __init__(self, name: str, options: Mapping[str, Any], client: Callable[[], Client]) -> None:
        super().__init__(name, options)
        self._client = client

    def pause(self, duration: Duration | None = None, *, key: Key | None = None) -> None:
        """Start no job that uses this limiter, or one of its keys. Claimed jobs continue.

        A pause never shortens an earlier one.

        Args:
            duration: How long the pause lasts, as seconds or a timedelta. With None, it lasts until
                `resume`.
            key: The only key to pause. With None, the whole limiter is paused.

        Raises:
            InvalidOption: `duration` or `key` is invalid.
        """
        seconds = validation.optional(validation.duration)("pause: duration", duration)
        key = validation.optional(validation.key)("pause: key", key)
        self._client().control(limiters.pause, self.name, key, seconds)

    async def apause(self, duration: Duration | None = None, *, key: Key | None = None) -> None:
        """Start no job that uses this limiter, or one of its keys. Claimed jobs continue.

        A pause never shortens an earlier one.

        Args:
            duration: How long the pause lasts, as seconds or a timedelta. With None, it lasts until
                `resume`.
            key: The only key to pause. With None, the whole limiter is paused.

        Raises:
            InvalidOption: `duration` or `key` is invalid.
        """
        await self._client().acontrol(lambda: self.pause(duration, key=key))

    def resume(self, *, key: Key | None = None) -> None:
        """Undo `pause`, so that jobs start again.

        Args:
            key: The only key whose own pause ends. With None, the pause of the limiter and those of
                all its keys end.

        Raises:
            InvalidOption: `key` is invalid.
        """
        key = validation.optional(validation.key)("resume: key", key)
        self._client().control(limiters.resume, self.name, key)

    async def aresume(self, *, key: Key | None = None) -> None:
        """Undo `pause`, so that jobs start again.

        Args:
            key: The only key whose own pause ends. With None, the pause of the limiter and those of
                all its keys end.

        Raises:
            InvalidOption: `key` is invalid.
        """
        await self._client().acontrol(lambda: self.resume(key=key))

    def override(self, **options: Unpack[LimiterOptions]) -> None:
        """Set limits that take priority over the declared limits, until `clear_overrides`.

        Overrides add to earlier overrides, and survive restarts.

        Args:
            **options: `rate`, `concurrency` or both. A mapping changes only the keys that it names,
                unless it has "*". See `LimiterOptions`.

        Raises:
            InvalidOption: An option is invalid.
        """
        self._client().control(limiters.override, self.name, check_limits(self.name, options))

    async def aoverride(self, **options: Unpack[LimiterOptions]) -> None:
        """Set limits that take priority over the declared limits, until `clear_overrides`.

        Overrides add to earlier overrides, and survive restarts.

        Args:
            **options: `rate`, `concurrency` or both. A mapping changes only the keys that it names,
                unless it has "*". See `LimiterOptions`.

        Raises:
            InvalidOption: An option is invalid.
        """
        await self._client().acontrol(lambda: self.override(**options))

    def clear_overrides(self) -> None:
        """Remove all overrides, so that the declared limits apply again."""
        self._client().control(limiters.override, self.name, None)

    async def aclear_overrides(self) -> None:
        """Remove all overrides, so that the declared limits apply again."""
        await self._client().acontrol(self.clear_overrides)

    def stats(self) -> LimiterStats:
        """Read the limiter's settings, and how much of it is in use.

        Returns:
            The limits, any pause, and the use of the busiest keys.
        """
        client = self._client()
        return client.run(limiter_use.read, self.name, client.code.limiters)[0]

    async def astats(self) -> LimiterStats:
        """Read the limiter's settings, and how much of it is in use.

        Returns:
            The limits, any pause, and the use of the busiest keys.
        """
        return await self._client().off_loop(self.stats)
