"""Reading a function's parameters, without requiring that its annotations can be evaluated."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # A name that is defined later, or only for type checkers, becomes a ForwardRef.
    _OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _OPTIONS: dict[str, Any] = {}


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Use this in place of `inspect.signature`. Evaluate an annotation with `resolve`.

    A parameter that a decorator's wrapper does not take is left out, since the wrapper supplies it.
    """
    whole = inspect.signature(function, follow_wrapped=follow_wrapped, **_OPTIONS)
    while follow_wrapped and hasattr(function, "__wrapped__"):
        if (taken := _names_taken(function)) is not None and taken < whole.parameters.keys():
            return whole.replace(
                parameters=[p for p in whole.parameters.values() if p.name in taken]
            )
        function = function.__wrapped__
    return whole


def hides_parameters(function: Callable[..., Any]) -> bool:
    """Whether a decorator may supply one of the function's arguments without showing which."""
    return hasattr(function, "__wrapped__") and _names_taken(function) is None


def _names_taken(wrapper: Callable[..., Any]) -> set[str] | None:
    """None if it takes *args or **kwargs, or is written in C and does not say."""
    try:
        own = signature_of(wrapper, follow_wrapped=False).parameters
    except ValueError:
        return None
    return None if any(each.kind in VARIADIC for each in own.values()) else set(own)
