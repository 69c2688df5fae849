"""Describes an unexpected exception, without the secrets that its message may have."""

import traceback
from pathlib import Path

from skiplock.model.redaction import Secrets

LONGEST_MESSAGE = 500


def describe(error: Exception, secrets: Secrets) -> str:
    """Such as "KeyError: 'id', in key_of (shop.py, line 12)"."""
    # Mask before cutting, since a secret that is cut may no longer be recognised.
    text = secrets.mask(traceback.format_exception_only(error)[0].strip())[:LONGEST_MESSAGE]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{text}, in {frame.name} ({Path(frame.filename).name}, line {frame.lineno})"


def masked_traceback(error: Exception, secrets: Secrets) -> str:
    return secrets.mask("".join(traceback.format_exception(error)))
