"""A loopback TCP proxy that makes the network between a test and its server fail."""

import socket
import threading
from contextlib import suppress

from skiplock.db.url import parse_url
from tests.support.servers import loopback_url

READY_FOR_QUERY = b"Z\0\0\0\5"  # Then one byte of status.


class Link:
    """One client's connection, and the server's that it is joined to."""

    def __init__(self, client, server):
        self.client = client
        self.server = server
        self.sent = bytearray()
        self.swallowed = False
        self.lost_reply = None  # What has come of a reply that is to be lost.

    def cut(self):
        # Unlike close(), this wakes the threads that are reading.
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Within `with`, `url` leads to the same database as the URL given, without TLS."""

    def __init__(self, url):
        address = parse_url(url)
        self._postgresql = address.kind == "postgresql"
        port = address.params.get("port", 5432 if self._postgresql else 3306)
        self._target = (address.params["host"], int(port))
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.url = loopback_url(url, self._listener.getsockname()[1])
        self._lock = threading.RLock()
        self._links = set()
        self._threads = []
        self._to_lose = []
        self._dark = False
        self._closing = False

    def __enter__(self):
        self._acceptor = self._spawn(self._accept)
        return self

    def __exit__(self, *exception):
        self._closing = True
        socket.create_connection(self._listener.getsockname()).close()  # Wakes accept().
        self._acceptor.join()
        self._listener.close()
        self.drop()
        for thread in self._threads:
            thread.join()

    def drop(self):
        """Close every current connection."""
        with self._lock:
            for link in self._links:
                link.cut()

    def swallow(self, matching=None):
        """Silence for ever the current connections, or those whose client has sent `matching`.

        Neither end learns that the other has closed, as when a firewall forgets a connection.
        """
        with self._lock:
            for link in self._links:
                if matching is None or matching in link.sent:
                    link.swallowed = True

    def blackout(self):
        """Swallow the current connections, and new ones until `restore`."""
        with self._lock:
            self._dark = True
            self.swallow()

    def restore(self):
        """Let new connections work again. Those that were swallowed stay so."""
        self._dark = False

    def lose_reply(self, matching, times=1):
        """Let the server run the next packet that holds `matching`, then close without a reply."""
        with self._lock:
            self._to_lose += [matching] * times

    def _spawn(self, function, *args):
        thread = threading.Thread(target=function, args=args, daemon=True)
        thread.start()
        return thread

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closing:
                client.close()
                return
            with self._lock:
                try:
                    # In a blackout the server never hears of the client.
                    server = (
                        socket.socket() if self._dark else socket.create_connection(self._target)
                    )
                except OSError:
                    client.close()
                    continue
                link = Link(client, server)
                link.swallowed = self._dark
                self._links.add(link)
            self._threads.append(self._spawn(self._serve, link))

    def _serve(self, link):
        replies = self._spawn(self._pump, link, link.server, link.client, self._on_reply)
        self._pump(link, link.client, link.server, self._on_request)
        replies.join()
        with self._lock:
            self._links.discard(link)
            link.client.close()
            link.server.close()

    def _pump(self, link, source, destination, passes):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                if not link.swallowed and passes(link, data):
                    destination.sendall(data)
        if not link.swallowed:
            link.cut()

    def _on_request(self, link, data):
        with self._lock:
            start = len(link.sent)
            link.sent += data
            for matching in self._to_lose:
                # The bytes may straddle two reads.
                recent = link.sent[max(0, start - len(matching) + 1) :]
                if link.lost_reply is None and matching in recent:
                    self._to_lose.remove(matching)
                    link.lost_reply = b""
                    break
        return True

    def _on_reply(self, link, data):
        if link.lost_reply is None:
            return True
        link.lost_reply = (link.lost_reply + data)[-6:]
        # PostgreSQL may send rows before it commits, so wait for the end of its reply.
        if not self._postgresql or link.lost_reply.startswith(READY_FOR_QUERY):
            link.cut()
        return False
