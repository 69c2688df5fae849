"""Starting the companion's process, with a connection to it on which no call blocks."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

if sys.platform == "win32":

    class SocketChannel:
        """Windows can wait for a socket, but not for a pipe."""

        def __init__(self, command: list[str]) -> None:
            self._socket, theirs = socket.socketpair()
            with theirs:
                theirs.set_inheritable(True)
                try:
                    self.process = subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.DEVNULL,
                        env=os.environ | {"SKIPLOCK_COMPANION_SOCKET": str(theirs.fileno())},
                        startupinfo=subprocess.STARTUPINFO(
                            lpAttributeList={"handle_list": [theirs.fileno()]}
                        ),
                        # With a hidden console of its own, so that Ctrl-C and Ctrl-Break miss it.
                        creationflags=subprocess.CREATE_NO_WINDOW,
                    )
                except BaseException:
                    self._socket.close()
                    raise
            self._socket.setblocking(False)

        def send(self, data: bytes) -> int:
            return self._socket.send(data)

        def receive(self, size: int) -> bytes:
            with suppress(BlockingIOError, ConnectionError):
                return self._socket.recv(size)
            return b""

        def close(self) -> None:
            with self._socket, self.process:  # Waits for the process, and closes the socket.
                self.process.kill()

    Channel = SocketChannel

else:

    class PipeChannel:
        """A pipe holds an hour of heartbeats, where a Unix socket holds only a few hundred."""

        def __init__(self, command: list[str]) -> None:
            # In a session of its own, so that a signal to the worker's group misses it.
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            pipes = filter(None, (self.process.stdin, self.process.stdout))
            self._out, self._in = (pipe.fileno() for pipe in pipes)
            os.set_blocking(self._out, False)
            os.set_blocking(self._in, False)

        def send(self, data: bytes) -> int:
            return os.write(self._out, data)

        def receive(self, size: int) -> bytes:
            with suppress(BlockingIOError):
                return os.read(self._in, size)
            return b""

        def close(self) -> None:
            with self.process:  # Closes the pipes, and waits.
                self.process.kill()

    Channel = PipeChannel
