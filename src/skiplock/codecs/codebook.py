"""The codecs that an app knows, and the stored form of their output.

The stored form is the JSON string "skiplock:<names>:<base64>", so a column that holds it is still
JSON. The names are the format's and then each wrapper's, joined by "+".
"""

import binascii
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from skiplock.codecs.formats import JSON, Format, MessagePack, Raw
from skiplock.codecs.wrappers import LARGEST_BYTES, Codec, Compressed, Wrapper
from skiplock.errors import CodecError, InvalidOption, InvalidPayload, MissingCodec
from skiplock.model import validation
from skiplock.model.serialization import CODEC_PREFIX, Shape

# How a codec's stored form begins. A driver may return either str or bytes.
CODEC_PREFIXES = frozenset({CODEC_PREFIX, CODEC_PREFIX.encode()})
MOST_LAYERS = 4
# Read in place of an external source's message that exceeds one of the two limits below.
UNREADABLE = f'{CODEC_PREFIX}unreadable"'
# Stored in place of a result that has no annotation and is not plain JSON.
UNSTORED = f'{CODEC_PREFIX}unstored"'
LARGEST_FOREIGN = 64 * 1024 * 1024
DEEPEST = 1_000

_NAME = "[a-z0-9_.-]{1,24}"
_HEAD = re.compile(rf"{CODEC_PREFIX}({_NAME}(?:\+{_NAME}){{0,{MOST_LAYERS - 1}}}):")
_BUILT_IN: tuple[Codec, ...] = (JSON(), MessagePack(), Raw(), Compressed())

# From a job's queue and task, gives the codec that its code declares and the task's own queue.
OfTask = Callable[[str, str | None], tuple[Codec | None, str]]


def layers(codec: Codec) -> tuple[Format, list[Wrapper]]:
    """A codec's format, and its wrappers from the innermost to the outermost."""
    wrappers: list[Wrapper] = []
    while isinstance(codec, Wrapper):
        wrappers.insert(0, codec)
        codec = codec.inner
    return codec, wrappers


def names_of(codec: Codec) -> str:
    form, wrappers = layers(codec)
    return "+".join([form.name, *(each.name for each in wrappers)])


def check_codec(option: str, value: object) -> Codec:
    if not isinstance(value, Format | Wrapper):
        # The value is not shown, in case it is an encryption key.
        raise InvalidOption(f"{option} must be a codec, such as codecs.MessagePack().")
    form, wrappers = layers(value)
    if len(wrappers) >= MOST_LAYERS:
        raise InvalidOption(f"{option} may have up to {MOST_LAYERS - 1} wrappers.")
    for each in (form, *wrappers):
        name, owner = getattr(each, "name", None), f"{option}: the name of {type(each).__name__}"
        if not (isinstance(name, str) and re.fullmatch(_NAME, name)):
            raise validation.refuse(owner, "1 to 24 of a-z, 0-9, _, . and -", name)
        if any(name == ours.name and type(each) is not type(ours) for ours in _BUILT_IN):
            raise InvalidOption(f"{owner} is {name!r}, which a built-in codec has.")
    return value


def split(stored: str | bytes) -> tuple[str, str]:
    """The codec names and the base64 of a stored form. Both are empty for plain JSON."""
    text = stored if isinstance(stored, str) else stored.decode("latin-1")
    head = _HEAD.match(text)
    return (head[1], text[head.end() : -1]) if head else ("", "")


def names_in(stored: str | bytes) -> str:
    """The codec names that `split` gives, without reading the whole text."""
    return split(stored[:200])[0] if stored[: len(CODEC_PREFIX)] in CODEC_PREFIXES else ""


def join(names: str, text: str) -> str:
    return f'{CODEC_PREFIX}{names}:{text}"'


@lru_cache(maxsize=256)
def conceals(names: str) -> bool:
    """Whether any of these codecs may hide data. Any codec outside `_BUILT_IN` may."""
    return not {*names.split("+")} <= {"", *(each.name for each in _BUILT_IN)}


class Codebook:
    """An app's codecs: which one encodes each job, and how to decode each stored name."""

    def __init__(self, of_task: OfTask = lambda queue, task: (None, queue)) -> None:
        # Whether anything may be written with a codec other than JSON.
        self.in_use = False
        self.default: Codec | None = None
        self.of_queue: dict[str, Codec] = {}
        self._of_task = of_task
        self._kinds: dict[str, str] = {}
        self._formats: dict[str, Format] = {}
        self._unwrappers: dict[str, Callable[[bytes], bytes]] = {}
        # The wrappers that encrypt, by each name that they can unwrap.
        self.ciphers: dict[str, Wrapper] = {}
        for codec in _BUILT_IN:
            self.learn(codec, writes=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Codebook, ()  # A job may be pickled with an error, and must not include keys.

    def learn(self, codec: Codec, *, writes: bool = True) -> Codec:
        form, wrappers = layers(codec)
        parts: list[Codec] = [form, *wrappers]
        for each in parts:
            known = self._kinds.setdefault(each.name, kind := type(each).__qualname__)
            if known != kind:
                raise InvalidOption(f"The codecs {known} and {kind} share the name {each.name!r}.")
        self._formats[form.name] = form
        for wrapper in wrappers:
            self._unwrappers |= wrapper.readers()
            self.ciphers |= dict.fromkeys(wrapper.readers() if wrapper.encrypts else (), wrapper)
        self.in_use = self.in_use or writes
        return codec

    def codec_for(self, queue: str, task: str | None) -> Codec | None:
        """A job's codec. A task that is encrypted in its own queue is encrypted in any other."""
        own, home = self._of_task(queue, task)
        codec = own or self.of_queue.get(queue) or self.default
        if home == queue or own or (codec and conceals(names_of(codec))):
            return codec
        at_home = self.of_queue.get(home) or self.default
        return at_home if at_home and conceals(names_of(at_home)) else codec

    def encode(
        self, queue: str, task: str | None, text: str, shape: Shape, *, is_result: bool = False
    ) -> str:
        """Encode JSON that `shape` produced with the job's codec, and return the stored form."""
        return self.encode_with(self.codec_for(queue, task), text, shape, is_result=is_result)

    def encode_with(
        self, codec: Codec | None, text: str, shape: Shape, *, is_result: bool = False
    ) -> str:
        if not codec:
            return text
        form, wrappers = layers(codec)
        try:
            names, data = _formatted(form, text, shape, is_result)
            for wrapper in wrappers:
                if len(data) >= wrapper.smallest:
                    names, data = f"{names}+{wrapper.name}", wrapper.wrap(data)
                if len(data) > LARGEST_BYTES:
                    break
            if len(data) > LARGEST_BYTES:
                raise ValueError(f"it makes {len(data):,} bytes; the limit is {LARGEST_BYTES:,}")
            stored = binascii.b2a_base64(data, newline=False).decode()
        except Exception as error:
            raise InvalidPayload(
                f"{shape.subject} cannot be stored by the codec {names_of(codec)}: {error}"
            ) from error
        return text if names == JSON.name else join(names, stored)

    def cipher_of(self, names: str) -> Wrapper | None:
        """The wrapper that encrypts under these names, if this app has it."""
        return next((self.ciphers[name] for name in names.split("+") if name in self.ciphers), None)

    def encrypt_like(self, names: str, text: str) -> str:
        """Encrypt JSON with the wrapper that encrypts under `names`, if this app has one."""
        if (cipher := self.cipher_of(names)) is None:
            return text
        try:
            stored = binascii.b2a_base64(cipher.wrap(text.encode()), newline=False).decode()
        except Exception as error:
            raise InvalidPayload(f"The codec {cipher.name} cannot store it: {error}") from error
        return join(f"{JSON.name}+{cipher.name}", stored)

    def decode(self, stored: str | bytes) -> str | bytes:
        """Decode a stored form to JSON. Plain JSON is returned unchanged."""
        if stored[: len(CODEC_PREFIX)] not in CODEC_PREFIXES:
            return stored
        if stored == UNREADABLE:
            raise CodecError(
                f"The message's body or headers are nested {DEEPEST:,} deep, "
                f"or take over {LARGEST_FOREIGN >> 20} MiB with each number written out in full."
            )
        if stored in (UNSTORED, UNSTORED.encode()):
            raise InvalidPayload(
                "A result was not stored, though its job completed. A function with no return "
                "annotation can store up to 4 MiB of JSON's own types, which exclude tuples. "
                "Annotate its result, or declare it with ignore_result=True."
            )
        names, text = split(stored)
        if not names:
            return stored
        if missing := self.lacks(names):
            raise missing
        form, *wrappers = names.split("+")
        try:
            data = binascii.a2b_base64(text)
            for name in reversed(wrappers):
                data = self._unwrappers[name](data)
            if form != JSON.name:
                data = msgspec.json.encode(self._formats[form].decode(data))
        except Exception as error:
            raise CodecError(f"The codec {names} cannot read it: {error}") from error
        return data

    def lacks(self, names: str) -> MissingCodec | None:
        form, *wrappers = names.split("+")
        unknown = [name for name in wrappers if name not in self._unwrappers]
        if not unknown and form in self._formats:
            return None
        name = unknown[0] if unknown else form
        if name.startswith("aes-"):
            return MissingCodec(
                f"It is encrypted with the key {name}, which this app lacks. "
                "Add that key to Encrypted(keys=...)."
            )
        return MissingCodec(
            f"It is stored by the codec {name!r}, which this app lacks. "
            "Add that codec to Skiplock(old_codecs=...)."
        )


def _formatted(form: Format, text: str, shape: Shape, is_result: bool) -> tuple[str, bytes]:
    if type(form) is not JSON:
        values = shape.plain(text)
        if not (is_result and type(form) is Raw and not isinstance(values, bytes | bytearray)):
            data = form.encode(values)
            back = msgspec.json.encode(form.decode(data))
            if back != text.encode() and _sorted(back) != _sorted(text):
                raise ValueError("it would come back changed")
            return form.name, data
    return JSON.name, text.encode()


def _sorted(text: str | bytes) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(text), order="sorted")
