"""Values to JSON and back, by their annotations."""

from skiplock.shapes.shape import (
    ANY,
    LARGEST_PAYLOAD,
    SEAL,
    Placeholder,
    Shape,
    as_json,
    checkpoint_shape,
    shape_for_value,
)
from skiplock.shapes.translation import decodable

__all__ = [
    "ANY",
    "LARGEST_PAYLOAD",
    "SEAL",
    "Placeholder",
    "Shape",
    "as_json",
    "checkpoint_shape",
    "decodable",
    "shape_for_value",
]
