"""The board: an ASGI application in which an operator sees and manages jobs and workers."""

from importlib.util import find_spec

from skiplock.errors import MissingExtra

if not (find_spec("starlette") and find_spec("jinja2")):
    raise MissingExtra("The board", "board")

from skiplock.board.access import Token, allow_everyone
from skiplock.board.board import Board

__all__ = ["Board", "Token", "allow_everyone"]
