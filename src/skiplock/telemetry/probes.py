"""A worker's probes and metrics over HTTP, on threads that the worker cannot block."""

import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from skiplock.errors import MissingExtra
from skiplock.worker.reporting.health import Health

_TEXT = "text/plain; charset=utf-8"


def serve(address: tuple[str, int], health: Callable[[], Health]) -> str:
    """Serve for as long as the process lives, and return the URL."""
    server = _Server(address, health)
    threading.Thread(target=server.serve_forever, name="skiplock probes", daemon=True).start()
    host, port = address[0], server.server_address[1]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


# Not an HTTPServer, which waits for a reverse look-up of its own address.
class _Server(ThreadingTCPServer):
    # On Windows this option would let two workers listen on one port.
    allow_reuse_address = sys.platform != "win32"
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: tuple[str, int], health: Callable[[], Health]) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.health = health
        super().__init__(address, _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client that disconnects is not worth logging.
            super().handle()

    def do_GET(self) -> None:
        status, body, content_type = self._answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self, path: str) -> tuple[int, bytes, str]:
        health = self.server.health
        if path == "/healthz":
            return (503, b"stalled\n", _TEXT) if health().stalled else (200, b"live\n", _TEXT)
        if path == "/readyz":
            return (200, b"ready\n", _TEXT) if health().ready else (503, b"not ready\n", _TEXT)
        if path != "/metrics":
            return 404, b"There are /healthz, /readyz and /metrics.\n", _TEXT
        try:
            from skiplock.telemetry.prometheus import worker_exposition
        except MissingExtra as error:
            return 501, f"{error}\n".encode(), _TEXT
        return 200, *worker_exposition(health(), self.headers.get("Accept", ""))

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing: a line for each probe would flood the worker's log."""
