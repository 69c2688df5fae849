"""Finding the application's Sentry SDK, and passing its trace on in a job's headers.

Skiplock never imports the SDK. Callers test `SDK in sys.modules` first, which is all that an
application without Sentry pays.
"""

import sys
from collections.abc import Mapping
from typing import Any

SDK = "sentry_sdk"

_TRACE = "sentry-trace"
# Not "baggage", which OpenTelemetry writes.
_BAGGAGE = "sentry-baggage"
# Baggage comes from a request's client, and must not use up the space for a job's headers.
_LONGEST_BAGGAGE = 2_000


def active_sdk() -> Any:
    """The `sentry_sdk` module if `init` has given it somewhere to send to, or else None."""
    sdk: Any = sys.modules.get(SDK)
    # An earlier release lacks this name, and so does a module that is still being imported.
    if not hasattr(sdk, "get_isolation_scope"):
        return None
    client = sdk.get_client()
    return sdk if client.transport or getattr(client, "spotlight", None) else None


def trace_headers() -> dict[str, str]:
    headers = {}
    if sdk := active_sdk():
        with sdk.utils.capture_internal_exceptions():
            if trace := sdk.get_traceparent():
                headers[_TRACE] = trace
            if 0 < len(baggage := sdk.get_baggage() or "") <= _LONGEST_BAGGAGE:
                headers[_BAGGAGE] = baggage.encode("ascii", "replace").decode()
    return headers


def incoming_trace(headers: Mapping[str, str]) -> dict[str, str]:
    """A job's headers, as `sentry_sdk.continue_trace` takes them."""
    if _TRACE not in headers:
        return {}
    return {_TRACE: headers[_TRACE], "baggage": headers.get(_BAGGAGE) or headers.get("baggage", "")}
