"""The harness's end of the protocol: an adapter in a process of its own."""

import json
import os
import re
import select
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks import environments
from benchmarks.environments import Failed

PAYLOAD = 100
PATIENCE = 300


class Process:
    def __init__(self, system, url, *, payload=PAYLOAD, stamped=False):
        command, variables = environments.command(system.adapter)
        # Replies have a pipe to themselves, because some peers log to standard output.
        ours, theirs = os.pipe()
        config = {
            "adapter": system.adapter,
            "settings": system.settings,
            "url": url,
            "payload": payload,
            "stamped": stamped,
            "replies": theirs,
        }
        self._replies = os.fdopen(ours)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by __exit__
        self._process = subprocess.Popen(
            [*command, json.dumps(config)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            bufsize=0,
            pass_fds=[theirs],
            cwd=environments.HERE.parent,
            env=variables,
            start_new_session=True,
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._replies.close()
        self._log.close()

    def ask(self, command, **arguments):
        self.send(command, **arguments)
        return self.receive()

    def send(self, command, **arguments):
        with suppress(BrokenPipeError):  # receive() says why.
            self._process.stdin.write(json.dumps([command, arguments]).encode() + b"\n")

    def receive(self):
        ready, _, _ = select.select([self._replies], [], [], PATIENCE)
        if line := ready and self._replies.readline():
            return json.loads(line)
        raise self.failure("its process ended" if ready else "its process stopped answering")

    def failure(self, reason):
        self._log.seek(0)
        return Failed(f"{reason}\n{self._log.read()[-2000:].decode(errors='replace')}".strip())

    def megabytes(self, field):
        """VmRSS for resident memory now, VmHWM for its peak."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024 / 1e6
