"""Formats, which convert plain values to bytes and back."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec


class Format(ABC):
    """The base class of codecs that convert plain values to bytes and back.

    A subclass defines `name`, `encode` and `decode`. Plain values are None, booleans, numbers,
    strings, bytes, lists, and dicts with string keys. A value that the format would change is
    refused with `InvalidPayload` before it is stored.

    Attributes:
        name: Identifies the format in each stored job. 1 to 24 of a-z, 0-9, "_", "." and "-".
    """

    name: str

    @abstractmethod
    def encode(self, value: Any) -> bytes:
        """Convert a plain value to bytes.

        Args:
            value: A job's data, result or checkpoint, as plain values.

        Returns:
            The bytes to store.
        """

    @abstractmethod
    def decode(self, data: bytes) -> Any:
        """Convert stored bytes back to a plain value.

        Args:
            data: Bytes that `encode` returned.

        Returns:
            A value equal to the one that was encoded.
        """


class JSON(Format):
    """The default format: JSON text, which SQL can read.

    Give it to a task to exempt that task from the codec of its queue or its app.
    """

    name = "json"

    def encode(self, value: Any) -> bytes:
        return msgspec.json.encode(value)

    def decode(self, data: bytes) -> Any:
        return msgspec.json.decode(data)


class MessagePack(Format):
    """The MessagePack format. Bytes are kept as they are, and integers must fit in 64 bits.

    The result is stored as base64, so this format alone saves no space.
    """

    name = "msgpack"

    def encode(self, value: Any) -> bytes:
        return msgspec.msgpack.encode(value)

    def decode(self, data: bytes) -> Any:
        return msgspec.msgpack.decode(data)


class Raw(Format):
    """A format for data that is already bytes, sent to a queue's handler with `send`.

    Other data is refused with `InvalidPayload`. A result that is not bytes is stored as JSON.
    """

    name = "raw"

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, bytes | bytearray):
            raise TypeError("it takes bytes, sent to a queue's handler with send()")
        return bytes(value)

    def decode(self, data: bytes) -> Any:
        return data
