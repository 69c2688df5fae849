"""Values to JSON and back, by their annotations."""

from skiplock.model.serialization.shape import (
    ANY,
    CODEC_PREFIX,
    IGNORED,
    LARGEST_PAYLOAD,
    Placeholder,
    Shape,
    as_json,
    checkpoint_shape,
    shape_for_value,
)
from skiplock.model.serialization.translation import decodable

__all__ = [
    "ANY",
    "CODEC_PREFIX",
    "IGNORED",
    "LARGEST_PAYLOAD",
    "Placeholder",
    "Shape",
    "as_json",
    "checkpoint_shape",
    "decodable",
    "shape_for_value",
]
