"""The board's style sheet, script and icon, which it serves itself."""

import hashlib
from functools import cache
from pathlib import Path

from starlette.responses import PlainTextResponse, Response

_TYPES = {"board.css": "text/css", "board.js": "text/javascript", "icon.svg": "image/svg+xml"}


@cache
def _content(name: str) -> bytes:
    return (Path(__file__).with_name("static") / name).read_bytes()


@cache
def version() -> str:
    return hashlib.sha256(b"".join(map(_content, _TYPES))).hexdigest()[:12]


def serve(name: str, wanted_version: str | None) -> Response:
    if name not in _TYPES:
        return PlainTextResponse("Not Found", 404)
    # During a deploy, a page of one release may ask another release for its files.
    caching = "private, max-age=31536000" if wanted_version == version() else "no-store"
    return Response(_content(name), headers={"Cache-Control": caching}, media_type=_TYPES[name])
