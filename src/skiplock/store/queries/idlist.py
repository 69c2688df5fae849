"""`IdList`: millions of job ids in little memory."""

import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from operator import sub
from typing import Annotated, Self

import msgspec

IDS_PER_BLOCK = 10_000
# msgpack takes up to 9 bytes for a number, and up to 5 for the length of a list.
_LARGEST_BLOCK_BYTES = 9 * IDS_PER_BLOCK + 5
_GAPS = msgspec.msgpack.Decoder(list[Annotated[int, msgspec.Meta(gt=0)]])


class IdList:
    """Increasing ids. Each block holds the gaps between some of them, compressed.

    Consecutive ids take almost no memory, and scattered ids take a byte or two each.
    """

    def __init__(self, ids: Iterable[int] = ()) -> None:
        self.blocks: list[bytes] = []
        self._last_ids: list[int] = []
        self._length = 0
        self.extend(ids)

    @classmethod
    def of_blocks(cls, blocks: Iterable[bytes]) -> Self:
        """Rebuild a list from all its `blocks` or its first few.

        Raise ValueError for other data.
        """
        made = cls()
        for block in blocks:
            ids = _unpack(block)
            if not (ids and made.last < ids[0] and ids[-1] < 2**63):
                raise ValueError("The ids do not rise.")
            made._append(block, ids)
        return made

    def extend(self, ids: Iterable[int]) -> None:
        """Add increasing ids, all of them higher than `last`."""
        rest = iter(ids)
        while some := list(islice(rest, IDS_PER_BLOCK)):
            gaps = list(map(sub, some, [0, *some]))
            self._append(zlib.compress(msgspec.msgpack.encode(gaps)), some)

    def _append(self, block: bytes, ids: list[int]) -> None:
        self.blocks.append(block)
        self._last_ids.append(ids[-1])
        self._length += len(ids)

    @property
    def last(self) -> int:
        """The highest id, or 0."""
        return self._last_ids[-1] if self._last_ids else 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, job_id: int) -> bool:
        return self.page(job_id - 1, 1) == [job_id]

    def page(self, after: int, count: int) -> list[int]:
        """Up to `count` of the ids beyond `after`. It is empty only if there are none."""
        return next(self.pages(after), [])[:count]

    def pages(self, after: int = 0) -> Iterator[list[int]]:
        """The ids beyond `after`, a block at a time."""
        for block in islice(self.blocks, bisect_left(self._last_ids, after + 1), None):
            ids = _unpack(block)
            yield ids[bisect_right(ids, after) :]


def _unpack(block: bytes) -> list[int]:
    try:
        gaps = _GAPS.decode(zlib.decompressobj().decompress(block, _LARGEST_BLOCK_BYTES))
    except (zlib.error, msgspec.DecodeError) as error:
        raise ValueError(str(error)) from None
    return list(accumulate(gaps))
