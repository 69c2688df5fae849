"""Wrappers: bytes to other bytes and back."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable

from skiplock.codecs.formats import JSON, Format
from skiplock.model import validation
from skiplock.model.serialization import LARGEST_PAYLOAD

# A format or a wrapper may add a little to the largest JSON.
LARGEST_BYTES = 2 * LARGEST_PAYLOAD


class Wrapper(ABC):
    """Changes the bytes that the codec inside it makes."""

    # Stored with each job: up to 24 of a-z, 0-9, "_", "." and "-".
    name: str
    inner: "Codec" = JSON()
    # Fewer bytes than this are stored without this wrapper.
    smallest = 0
    # Whether it hides data. Then it also hides the errors and the progress of its jobs.
    encrypts = True

    def __init__(self, inner: "Codec | None" = None) -> None:
        if not isinstance(inner, Format | Wrapper | None):
            raise validation.refuse(
                f"{type(self).__name__}: inner", "a codec, such as MessagePack()", inner
            )
        self.inner = inner or JSON()

    @abstractmethod
    def wrap(self, data: bytes) -> bytes: ...

    @abstractmethod
    def unwrap(self, data: bytes) -> bytes: ...

    def readers(self) -> dict[str, Callable[[bytes], bytes]]:
        """Each name that it can undo, with the function that does."""
        return {self.name: self.unwrap}

    def digests(self, data: bytes) -> dict[str, bytes]:
        """For each name in `readers`, 16 bytes or more that depend on `data` and on that key.

        They are stored for a job's unique key, in place of a digest that anyone could work out.
        """
        return {}


Codec = Format | Wrapper


class Compressed(Wrapper):
    name = "zlib"
    smallest = 256
    encrypts = False

    def __init__(self, inner: Codec | None = None, *, level: int = 6) -> None:
        super().__init__(inner)
        self._level = validation.integer(1, 9)("Compressed: level", level)

    def wrap(self, data: bytes) -> bytes:
        return zlib.compress(data, self._level)

    def unwrap(self, data: bytes) -> bytes:
        stream = zlib.decompressobj()
        whole = stream.decompress(data, LARGEST_BYTES + 1)
        if not stream.eof:
            raise ValueError(f"it is cut short, or holds more than {LARGEST_BYTES:,} bytes")
        return whole
