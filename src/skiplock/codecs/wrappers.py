"""Wrappers, which transform the bytes of another codec, as compression does."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable

from skiplock.codecs.formats import JSON, Format
from skiplock.model import validation
from skiplock.model.serialization import LARGEST_PAYLOAD

# A format or a wrapper may add a little to the largest JSON.
LARGEST_BYTES = 2 * LARGEST_PAYLOAD


class Wrapper(ABC):
    """The base class of codecs that transform another codec's bytes, as compression does.

    A subclass defines `name`, `wrap` and `unwrap`, and may define `encrypts` and `digests`. A codec
    can have up to three wrappers, and produce up to 8 MiB.

    Args:
        inner: The codec whose bytes are transformed. The default is `JSON()`.

    Attributes:
        name: Identifies the wrapper in each stored job. 1 to 24 of a-z, 0-9, "_", "." and "-".
        encrypts: Whether the wrapper hides data. If so, which is the default, it is also applied to
            its jobs' errors and progress. Set it to False in a wrapper that hides nothing.

    Raises:
        InvalidOption: `inner` is not a codec.
    """

    name: str
    inner: "Codec" = JSON()
    # Data with fewer bytes than this is stored without this wrapper.
    smallest = 0
    encrypts = True

    def __init__(self, inner: "Codec | None" = None) -> None:
        if not isinstance(inner, Format | Wrapper | None):
            raise validation.refuse(
                f"{type(self).__name__}: inner", "a codec, such as MessagePack()", inner
            )
        self.inner = inner or JSON()

    @abstractmethod
    def wrap(self, data: bytes) -> bytes:
        """Transform bytes before they are stored.

        Args:
            data: The bytes from the inner codec.

        Returns:
            The transformed bytes.
        """

    @abstractmethod
    def unwrap(self, data: bytes) -> bytes:
        """Reverse `wrap`.

        Args:
            data: Bytes that `wrap` returned.

        Returns:
            The bytes that `wrap` was given.
        """

    def readers(self) -> dict[str, Callable[[bytes], bytes]]:
        """Each stored name that this wrapper can unwrap, with the function that unwraps it."""
        return {self.name: self.unwrap}

    def digests(self, data: bytes) -> dict[str, bytes]:
        """Compute keyed digests, which hide the unique keys of encrypted jobs.

        They are stored in place of a plain digest, which anyone could compute from a guess.

        Args:
            data: The plain digest of a job's unique key.

        Returns:
            For each name that this wrapper can unwrap (usually only `name`), 16 or more bytes that
            depend on both `data` and that name's secret key. The default is an empty dict, which
            leaves unique keys as plain digests.
        """
        return {}


Codec = Format | Wrapper
"""The type of any codec: a format, or a wrapper around another codec."""


class Compressed(Wrapper):
    """Compresses another codec's bytes with zlib. Data under 256 bytes is not compressed.

    Args:
        inner: The codec whose bytes are compressed. The default is `JSON()`.
        level: The zlib level, from 1 (fastest) to 9 (smallest).

    Raises:
        InvalidOption: `inner` is not a codec, or `level` is out of range.
    """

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
            raise ValueError(f"it is truncated, or holds more than {LARGEST_BYTES:,} bytes")
        return whole
