"""Values to stored text and back."""

from skiplock.codecs.codec import ANY, Codec, canonical, codec_for_value
from skiplock.codecs.models import decodable

__all__ = ["ANY", "Codec", "canonical", "codec_for_value", "decodable"]
