"""Reading a function's parameters, without requiring that its annotations can be evaluated."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # A name that is defined later, or only for type checkers, becomes a ForwardRef.
    _OPTIONS: dict[str, Any] = {"annotation_format": Format.FORWARDREF}
else:
    _OPTIONS: dict[str, Any] = {}


def signature_of(function: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Use this in place of `inspect.signature`. Evaluate an annotation with `resolve`."""
    return inspect.signature(function, follow_wrapped=follow_wrapped, **_OPTIONS)
