"""Values to stored text and back."""

from skiplock.codecs.codec import ANY, Codec, as_json, codec_for_value
from skiplock.codecs.models import decodable

__all__ = ["ANY", "Codec", "as_json", "codec_for_value", "decodable"]
