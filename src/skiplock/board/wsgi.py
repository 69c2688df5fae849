"""Converts a WSGI request to Starlette's, and Starlette's response to WSGI's."""

from http.client import responses
from wsgiref.types import StartResponse, WSGIEnvironment

from starlette.requests import Request
from starlette.responses import Response

from skiplock.errors import UsageError


def request_of(environ: WSGIEnvironment) -> Request:
    """Return the request without its body."""
    root, path = (
        environ.get(name, "").encode("latin-1").decode(errors="replace")
        for name in ("SCRIPT_NAME", "PATH_INFO")
    )
    headers = [
        (name.removeprefix("HTTP_").replace("_", "-").lower().encode(), value.encode("latin-1"))
        for name, value in environ.items()
        if name.startswith("HTTP_") or name in ("CONTENT_TYPE", "CONTENT_LENGTH")
    ]
    client = environ.get("REMOTE_ADDR")
    return Request(
        {
            "type": "http",
            "method": environ["REQUEST_METHOD"],
            "scheme": environ["wsgi.url_scheme"],
            "root_path": root,
            "path": root + path,
            "query_string": environ.get("QUERY_STRING", "").encode("latin-1"),
            "headers": headers,
            "client": (client, int(environ.get("REMOTE_PORT") or 0)) if client else None,
            "wsgi_environ": environ,
        }
    )


def read_body(environ: WSGIEnvironment, most_bytes: int) -> bytes:
    length = environ.get("CONTENT_LENGTH", "")
    if length.isdecimal():
        most_bytes = min(int(length), most_bytes)
    elif not environ.get("wsgi.input_terminated"):
        return b""  # Reading would wait for the client's next request.
    body = bytearray()
    while len(body) < most_bytes and (part := environ["wsgi.input"].read(most_bytes - len(body))):
        body += part
    # A form that is cut short could lose a filter, and so apply to more jobs.
    return b"" if length.isdecimal() and len(body) < most_bytes else bytes(body)


def send(response: Response, request: Request, start_response: StartResponse) -> list[bytes]:
    if not hasattr(response, "body"):
        raise UsageError(
            f"Under WSGI, the board's authorize cannot return a {type(response).__name__}. "
            "Return a response with a whole body, such as a RedirectResponse."
        )
    status = response.status_code
    start_response(f"{status} {responses.get(status, 'Unknown')}", response.headers.items())
    return [] if request.method == "HEAD" else [bytes(response.body)]
