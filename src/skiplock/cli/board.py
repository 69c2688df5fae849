"""`skiplock board`."""

import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import closing, suppress
from importlib.util import find_spec
from urllib.parse import quote

import click

from skiplock import MissingExtra, Skiplock
from skiplock.cli.connecting import with_app
from skiplock.cli.interrupts import interruptible
from skiplock.cli.logs import show_logs
from skiplock.cli.terminal import Mistake

PORT = 8642


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=PORT, show_default=True, help="0 picks one."
)
@click.option("--read-only", is_flag=True, help="Let nobody change anything.")
@click.option("--secret", multiple=True, metavar="NAME", help="Also hide values of this name.")
@with_app
def board(jobs: Skiplock, host: str, port: int, read_only: bool, secret: tuple[str, ...]) -> None:
    """Serve the board, which needs none of the application's code.

    It asks for a token: SKIPLOCK_BOARD_TOKEN, or else a new one, which is in the link it prints.
    """
    show_logs(None)
    serve(jobs, host, port, read_only=read_only, secret=secret)


def require_extra() -> None:
    if not all(map(find_spec, ("jinja2", "starlette", "uvicorn"))):
        raise MissingExtra("The board", "board")


def serve(
    jobs: Skiplock, host: str, port: int, *, read_only: bool = False, secret: Sequence[str] = ()
) -> None:
    """Serve the board until SIGTERM or Ctrl-C."""
    require_extra()
    import uvicorn

    from skiplock.board import Board, Token

    given = os.environ.get("SKIPLOCK_BOARD_TOKEN")
    token = secrets.token_urlsafe(24) if given is None else given
    app = Board(jobs, authorize=Token(token), read_only=read_only, secret=secret)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise Mistake(f"Cannot listen on {host} port {port}: {reason}. See --port.") from None
    # A browser does not send what follows the #. A configured token must stay out of logs.
    link = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
    fragment = "" if given else f"#token={quote(token)}"
    click.echo(f"The board of {jobs.url} is at\n\n    {link}{fragment}\n")
    config = uvicorn.Config(
        app, log_config=None, log_level="warning", lifespan="off", timeout_graceful_shutdown=2
    )
    # uvicorn raises the signal again once it has stopped.
    with interruptible(), listener, closing(app), suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
