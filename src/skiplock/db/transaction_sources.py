"""Beginning a handler's transaction from the application's engine, pool or other source.

Each function in `_BEGIN_BY_CLASS` adds to an exit stack whatever commits the transaction if the
block succeeds, and rolls it back if the block raises.
"""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from functools import lru_cache, partial
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

from skiplock.db.adapters import class_names
from skiplock.db.adapters.routing import writer_of
from skiplock.db.commit_guard import forbid_commit
from skiplock.db.handler_connection import AsyncConnection, Connection
from skiplock.db.pool import Pool
from skiplock.errors import UsageError

T = TypeVar("T")
OffLoop = Callable[..., Awaitable[Any]]

# Some async pools would wait for a connection for ever.
OPENING_DEADLINE = 60


def opening_deadline(is_async: bool) -> AbstractAsyncContextManager[object]:
    return asyncio.timeout(OPENING_DEADLINE) if is_async else nullcontext()


async def resolve(source: Any, *, is_async: bool) -> Any:
    """Call a factory until it gives something that `begin` takes. This takes no connection."""
    if source is None or isinstance(source, str):
        return source
    source = getattr(source, "session_factory", source)
    if name := _known_class(type(source)):  # type: ignore[arg-type]
        if (needs_async := _BEGIN_BY_CLASS[name][0]) != is_async:
            raise UsageError(
                f"Transaction: a {name} is {'async' if needs_async else 'blocking'}, so the "
                f"handler must be {'an async' if needs_async else 'a plain'} def."
            )
        return source
    # What @contextmanager makes is callable too, as a decorator.
    if not callable(source) or hasattr(source, "__enter__") or hasattr(source, "__aenter__"):
        raise refuse_source(source)
    made = source()
    if inspect.iscoroutine(made):
        if not is_async:
            made.close()
            raise UsageError(f"Transaction: {source!r} is async, so the handler must be too.")
        async with opening_deadline(is_async):
            made = await made
    if made is None:
        raise UsageError(f"Transaction: {source!r} returned None.")
    return await resolve(made, is_async=is_async)


def pool_of(resolved: Any) -> tuple[object, int] | None:
    """The application's pool behind a resolved source, and its size, if it has a known limit."""
    if isinstance(resolved, str):
        django = sys.modules.get("django.db")
        is_known = django and resolved in django.connections
        pool = getattr(django.connections[resolved], "pool", None) if django and is_known else None
    else:
        engine = writer_of(resolved) if hasattr(resolved, "get_bind") else resolved
        pool = getattr(engine, "pool", engine)
    for name in class_names(type(pool)):  # type: ignore[arg-type]
        if name in _SIZE_BY_CLASS and (size := _SIZE_BY_CLASS[name](pool)):
            return pool, size
    return None


def _queue_pool_size(pool: Any) -> int:
    # SQLAlchemy has no public reader for the overflow, which is negative if there is no limit.
    return 0 if pool._max_overflow < 0 else int(pool.size() + pool._max_overflow)


_SIZE_BY_CLASS: dict[str, Callable[[Any], int]] = {
    "sqlalchemy.QueuePool": _queue_pool_size,
    "psycopg_pool.BasePool": attrgetter("max_size"),
    "asyncpg.Pool": methodcaller("get_max_size"),
}


async def begin(
    stack: AsyncExitStack, resolved: Any, own: Pool, *, is_async: bool, in_project: bool
) -> Any:
    """Return what the handler is given. Unless `is_async`, this never suspends.

    `in_project` means that Skiplock's Django app looks after each job's thread and connections.
    """
    if resolved is None:
        return await _own_connection(stack, own, is_async)
    if isinstance(resolved, str):
        return await _django(stack, resolved, is_async, in_project)
    _, begin_from = _BEGIN_BY_CLASS[_known_class(type(resolved))]  # type: ignore[arg-type]
    return await begin_from(stack, resolved)


@lru_cache(maxsize=256)
def _known_class(kind: type) -> str:
    """The key in `_BEGIN_BY_CLASS` for this class, or an empty string."""
    return next((name for name in _BEGIN_BY_CLASS if name in class_names(kind)), "")


def is_source(source: object) -> bool:
    # A sessionmaker makes a session for each job. A session given directly would be shared by all
    # jobs.
    shared = [name for name in _BEGIN_BY_CLASS if not name.endswith("Session")]
    known = any(name in shared for name in class_names(type(source)))  # type: ignore[arg-type]
    return source is None or isinstance(source, str) or known or callable(source)


def is_fixed(source: object) -> bool:
    """Whether the source gives every job the same kind of connection. A function may not."""
    names = class_names(type(source))  # type: ignore[arg-type]
    return not callable(source) or any(name.startswith("sqlalchemy.") for name in names)


def refuse_source(source: object) -> UsageError:
    return UsageError(
        "Transaction takes an SQLAlchemy sessionmaker or engine, an asyncpg or psycopg pool, a "
        f"Django alias, a function that returns one, or nothing. Got a {type(source).__name__}."
    )


async def _session(stack: AsyncExitStack, session: Any) -> Any:
    stack.enter_context(session)
    stack.enter_context(session.begin())
    stack.callback(forbid_commit(session.connection(bind_arguments={"bind": writer_of(session)})))
    return session


async def _async_session(stack: AsyncExitStack, session: Any) -> Any:
    await stack.enter_async_context(session)
    await stack.enter_async_context(session.begin())
    connection = await session.connection(bind_arguments={"bind": writer_of(session)})
    stack.callback(forbid_commit(connection.sync_connection))
    return session


async def _engine(stack: AsyncExitStack, engine: Any) -> Any:
    connection = stack.enter_context(engine.begin())
    stack.callback(forbid_commit(connection))
    return connection


async def _async_engine(stack: AsyncExitStack, engine: Any) -> Any:
    connection = await stack.enter_async_context(engine.begin())
    stack.callback(forbid_commit(connection.sync_connection))
    return connection


async def _psycopg_pool(stack: AsyncExitStack, pool: Any) -> Any:
    connection = stack.enter_context(pool.connection())
    stack.enter_context(connection.transaction())
    return connection


async def _async_pool(stack: AsyncExitStack, pool: Any) -> Any:
    lend = pool.acquire if hasattr(pool, "acquire") else pool.connection
    connection = await stack.enter_async_context(lend())
    await stack.enter_async_context(connection.transaction())
    return connection


_BEGIN_BY_CLASS: dict[str, tuple[bool, Callable[[AsyncExitStack, Any], Awaitable[Any]]]] = {
    "sqlalchemy.Session": (False, _session),
    "sqlalchemy.AsyncSession": (True, _async_session),
    "sqlalchemy.Engine": (False, _engine),
    "sqlalchemy.AsyncEngine": (True, _async_engine),
    "psycopg_pool.ConnectionPool": (False, _psycopg_pool),
    "psycopg_pool.AsyncConnectionPool": (True, _async_pool),
    "asyncpg.Pool": (True, _async_pool),
}


async def _own_connection(
    stack: AsyncExitStack, pool: Pool, is_async: bool
) -> Connection | AsyncConnection:
    if not is_async:
        return stack.enter_context(_handler_connection(pool))
    thread = ThreadPoolExecutor(1, "skiplock-transaction")
    stack.callback(thread.shutdown, wait=False)
    off_loop = partial(asyncio.get_running_loop().run_in_executor, thread)
    blocking = await stack.enter_async_context(on_thread(_handler_connection(pool), off_loop))
    return AsyncConnection(blocking, off_loop)


@contextmanager
def _handler_connection(pool: Pool) -> Iterator[Connection]:
    driver = pool.take()
    connection, begun = Connection(driver), False
    try:
        if connection.kind == "mysql":
            # Otherwise, what a handler wrote after catching a deadlock would commit by itself.
            driver.connection.autocommit(False)
        with driver.atomic():
            begun = True
            yield connection
    finally:
        connection._detach()
        pool.give_back(driver, sound=begun and not driver.in_transaction)


async def _django(stack: AsyncExitStack, alias: str, is_async: bool, in_project: bool) -> Any:
    django = sys.modules.get("django.db")
    if django is None or alias not in django.connections:
        raise UsageError(f"Transaction: Django has no database with the alias {alias!r}.")
    # In a project, middleware may have set up the job's connection, which must then stay open.
    plain = sys.modules["django.db.transaction"].atomic
    atomic = plain(alias) if in_project else _atomic(alias, last_use=is_async)
    if is_async:
        asgiref = sys.modules["asgiref.sync"]
        if not in_project:
            await _own_django_thread(stack, asgiref)
        await stack.enter_async_context(
            on_thread(atomic, lambda call, *args: asgiref.sync_to_async(call)(*args))
        )
    else:
        stack.enter_context(atomic)
    return sys.modules["django.utils.connection"].ConnectionProxy(django.connections, alias)


async def _own_django_thread(stack: AsyncExitStack, asgiref: Any) -> None:
    """Give this job's async queries their own thread, and so their own connection."""
    thread = ThreadPoolExecutor(1, "skiplock-transaction")
    stack.callback(thread.shutdown, wait=False)
    try:
        context = asgiref.ThreadSensitiveContext(executor=thread)
    except TypeError:
        # An older asgiref would use the thread of the context in which the worker was started.
        context = asgiref.ThreadSensitiveContext()
        inherited = asgiref.SyncToAsync.thread_sensitive_context.get(None)
        if inherited or getattr(asgiref.AsyncToSync.executors, "current", None):
            raise UsageError(
                "Transaction: under async_to_sync or inside a request, jobs would share one Django "
                "connection. Upgrade asgiref, or start the worker outside them."
            ) from None
    await stack.enter_async_context(context)


@contextmanager
def _atomic(alias: str, *, last_use: bool) -> Iterator[None]:
    connection = sys.modules["django.db"].connections[alias]
    # As Django does around a request, unless a test has the connection in a transaction.
    if tidy := not connection.in_atomic_block:
        connection.close_if_unusable_or_obsolete()
    try:
        with sys.modules["django.db.transaction"].atomic(alias):
            yield
    finally:
        if tidy:
            (connection.close if last_use else connection.close_if_unusable_or_obsolete)()


@asynccontextmanager
async def on_thread(manager: AbstractContextManager[T], off_loop: OffLoop) -> AsyncIterator[T]:
    """Use a blocking context manager on the one thread that `off_loop` runs things on."""
    entered: list[T] = []

    def leave(error: BaseException | None) -> None:
        # This runs after `__enter__` on the same thread, so it knows whether that succeeded, even
        # if the wait was cancelled.
        if entered:
            manager.__exit__(type(error) if error else None, error, None)

    try:
        await off_loop(lambda: entered.append(manager.__enter__()))
        yield entered[0]
    except BaseException as error:
        await asyncio.shield(off_loop(leave, error))
        raise
    await asyncio.shield(off_loop(leave, None))
