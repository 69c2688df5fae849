"""Encodes the counted jobs in a form, so that any board process can act on the confirmation.

The text lists the ids. If they do not all fit, it has a hash of the highest ids. Those are then
read again, and nothing is changed unless they are the same.
"""

import hashlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from typing import Annotated

import msgspec

from skiplock.errors import InvalidOption
from skiplock.monitor.counting import Count, IdReader
from skiplock.store.queries.idlist import IdList

# As text this is 800 kB, which is under the 1 MB that proxies commonly allow a form.
MOST_LISTED_BYTES = 600_000


class _Part(msgspec.Struct, array_like=True):
    """The jobs of one source."""

    source: str | None
    blocks: list[bytes]
    last: Annotated[int, msgspec.Meta(ge=0)]
    # The hash of the ids that follow those in `blocks`.
    rest_hash: bytes


def _hash(pages: Iterable[list[int]]) -> bytes:
    hashed = hashlib.sha256()
    for page in pages:
        hashed.update(msgspec.msgpack.encode(page))
    return hashed.digest()


def write(count: Count) -> str:
    parts, room = [], MOST_LISTED_BYTES
    # The lowest ids are listed, since workers and retention take those first.
    for source, ids in sorted(count.ids.items(), key=lambda each: len(each[1])):
        blocks = []
        for block in ids.blocks:
            if len(block) > room:
                break
            blocks.append(block)
            room -= len(block)
        rest = ids.pages(IdList.of_blocks(blocks).last)
        parts.append(_Part(source, blocks, ids.last, _hash(rest)))
    return urlsafe_b64encode(msgspec.msgpack.encode(parts)).decode()


def read(ticket: str, reader: IdReader) -> Count | None:
    """Return the jobs that were counted, or None if they can no longer be identified."""
    try:
        parts = msgspec.msgpack.decode(urlsafe_b64decode(ticket), type=list[_Part])
        found = {part.source: IdList.of_blocks(part.blocks) for part in parts}
    except (ValueError, msgspec.DecodeError):
        raise InvalidOption(
            "The form's list of jobs is damaged, so nothing was changed. Go back and ask again."
        ) from None
    for part in parts:
        ids = found[part.source]
        listed_to = ids.last
        ids.extend(reader.between(part.source, listed_to, part.last))
        if _hash(ids.pages(listed_to)) != part.rest_hash:
            return None
    return Count(found)
