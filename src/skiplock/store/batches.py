"""Cutting a long list into statements of a safe size."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

MOST_ROWS = 5_000
MOST_CHARACTERS = 1024 * 1024


def batches(rows: Sequence[T], size: Callable[[T], int]) -> Iterator[Sequence[T]]:
    """Split `rows`, in order. A row larger than the bound goes alone."""
    start = total = 0
    for index, characters in enumerate(map(size, rows)):
        total += characters
        if index > start and (total > MOST_CHARACTERS or index - start == MOST_ROWS):
            yield rows[start:index]
            start, total = index, characters
    if rows:
        yield rows[start:]
