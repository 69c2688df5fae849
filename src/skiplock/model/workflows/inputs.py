"""A step's inputs: the results of its parents, and how they merge with its stored arguments."""

import msgspec
from msgspec import Raw

from skiplock.codecs.codebook import Codebook
from skiplock.errors import InvalidPayload

# The argument name that stands for the whole of a job's data.
WHOLE = ""
LARGEST_INPUTS = 64 * 1024 * 1024

# References to steps, negative if optional. In a list, 0 marks an item that is a plain value.
Refs = int | list[int]
Outputs = str | list[str | None]


class Inputs(msgspec.Struct, gc=False):
    """Stored results by the name of their argument, or why the job has to end without them."""

    outputs: dict[str, Outputs]
    size: int = 0
    # The names of the codecs among them.
    codecs: tuple[str, ...] = ()
    # Whether they are the result of the workflow that the job continued as.
    continued: bool = False
    problem: str | None = None
    cancelled: bool = False


def data_of(payload: str | bytes, inputs: Inputs | None, codebook: Codebook) -> str | bytes:
    """The JSON that a job's handler gets."""
    given = codebook.decode(payload)
    if inputs is None or inputs.continued or not inputs.outputs:
        return given
    try:
        if WHOLE in inputs.outputs:
            return joined(inputs.outputs[WHOLE], codebook, given)
        arguments = _decode_object(given)
        for name, outputs in inputs.outputs.items():
            arguments[name] = Raw(joined(outputs, codebook, arguments.get(name, "[]")))
        return msgspec.json.encode(arguments)
    except (msgspec.DecodeError, IndexError) as error:
        raise InvalidPayload(f"Its parents' outputs do not fit its stored data: {error}") from None


def joined(outputs: Outputs, codebook: Codebook, given: str | bytes | Raw = "[]") -> str | bytes:
    if isinstance(outputs, str):
        return codebook.decode(outputs)
    items = _decode_list(given)[::-1] if None in outputs else []
    return msgspec.json.encode(
        [items.pop() if text is None else Raw(codebook.decode(text)) for text in outputs]
    )


_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_list = msgspec.json.Decoder(list[Raw]).decode
