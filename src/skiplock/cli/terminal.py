"""Text that is safe to show on a terminal."""

import re

import click

# Control characters except tab and newline, bidi controls, line separators and undecodable bytes.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


class Mistake(click.ClickException):
    """An error for the user to correct. It is shown as one line, with no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(escaped(" ".join(line.strip() for line in message.splitlines())))
