"""`Inject`: the parameter default that gives a handler one of the application's services."""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.parameters import VARIADIC, signature_of
from skiplock.model.signature import Supplied, is_depends, resolve

if TYPE_CHECKING:  # Type checkers have no public name for what `contextmanager` returns.
    from contextlib import _AsyncGeneratorContextManager as AsyncManager
    from contextlib import _GeneratorContextManager as Manager

T = TypeVar("T")
Scope = Literal["job", "worker"]
Provider = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Injection(Supplied):
    provider: Provider
    scope: Scope

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{name}: only a worker fills in an Inject. To call the task directly, pass it a value."
        )


@overload
def Inject(
    provider: "Callable[..., AsyncIterator[T] | AsyncManager[T] | Coroutine[Any, Any, T]]",
    *,
    scope: Scope = "job",
) -> T: ...
@overload
def Inject(provider: "Callable[..., Iterator[T] | Manager[T]]", *, scope: Scope = "job") -> T: ...
@overload
def Inject(provider: Callable[..., T], *, scope: Scope = "job") -> T: ...
def Inject(provider: Provider, *, scope: Scope = "job") -> Any:
    """Give a handler the value that a provider returns or yields.

    Use this as a parameter's default, as in `mailer: Mailer = Inject(get_mailer)`. Callers leave
    the parameter out, and it is not stored with the job.

    Args:
        provider: A function, a class or a generator, plain or async. Its own parameters may use
            `Inject` or FastAPI's `Depends`.
        scope: "job" makes the value for each attempt or batch. "worker" makes it once, when the
            worker starts, and all jobs share it.

    Returns:
        A marker that the worker replaces with the value.

    Raises:
        InvalidOption: `provider` is not callable, or `scope` is invalid.
    """
    if not callable(provider):
        raise validation.refuse("Inject: the provider", "a function, without parentheses", provider)
    validation.one_of("job", "worker")("Inject: scope", scope)
    return Injection(provider, scope)


class ProviderCall:
    """How to call a provider, and which dependencies it needs."""

    def __init__(self, provider: Provider, scope: Scope) -> None:
        self.title = f"the provider {getattr(provider, '__qualname__', provider)!s}"
        self.scope, self.call = scope, provider
        if _is(inspect.isgeneratorfunction, provider):
            self.call = contextmanager(provider)
        elif _is(inspect.isasyncgenfunction, provider):
            self.call = asynccontextmanager(provider)
        self.needs = {
            each.name: need
            for each in _parameters(provider)
            if (need := self._dependency(each, scope))
        }

    def _dependency(self, parameter: Parameter, scope: Scope) -> Injection | None:
        default, name = parameter.default, parameter.name
        if isinstance(default, Injection):
            if (scope, default.scope) == ("worker", "job"):
                raise InvalidOption(
                    f"{self.title} lasts as long as the worker, so its `{name}` must too: "
                    "give it scope='worker'."
                )
            return default
        if isinstance(default, Supplied):
            raise InvalidOption(f"{self.title}: only the handler itself can take a Transaction.")
        # Accept FastAPI's Depends, so that routes and jobs can share providers.
        kind: Any = parameter.annotation  # Enough for a lazy Annotated[Undefined, Depends(...)].
        with suppress(InvalidOption):
            kind = resolve(self.title, self.call, parameter.annotation)
        for marker in (default, *getattr(kind, "__metadata__", ())):
            if is_depends(marker):
                return Injection(marker.dependency or getattr(kind, "__origin__", kind), scope)
        if default is parameter.empty or type(default).__module__.startswith("fastapi."):
            raise InvalidOption(
                f"{self.title}: a job has no `{name}` to give it. Make that an Inject(...), or "
                "give it a plain default. Middleware calls current_job(), and then yields."
            )
        return None


def _is(test: Callable[[object], bool], provider: Provider) -> bool:
    while isinstance(provider, partial):
        provider = provider.func
    return test(provider) or test(type(provider).__call__)


def _parameters(provider: Provider) -> list[Parameter]:
    try:
        found = signature_of(provider).parameters.values()
    except ValueError:  # Such as dict.
        return []
    return [each for each in found if each.kind not in VARIADIC]
