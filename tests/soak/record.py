"""An append-only file of what happened, shared by all processes and independent of the store."""

import os
import time
from pathlib import Path
from typing import NamedTuple


class Event(NamedTuple):
    at: float
    pid: int
    name: str
    key: int  # A job's key or, for what befalls a worker, its process id.
    detail: str


class Record:
    def __init__(self, path):
        self.path = path

    def note(self, name, key, detail=""):
        # Timed first, or a freeze while the file opens would date a start after the thaw.
        line = f"{time.time()} {os.getpid()} {name} {key} {detail}\n"
        # One unbuffered append, so that a kill can neither lose nor tear a line.
        with open(self.path, "ab", buffering=0) as file:
            file.write(line.encode())

    def mark(self, key):
        """Leave a sign for a handler or a fault, which has no time to read the whole record."""
        Path(f"{self.path}.{key}").write_text(str(os.getpid()))

    def is_marked(self, key):
        return Path(f"{self.path}.{key}").exists()

    def marked_by(self, key):
        """The process that last marked this key, or 0."""
        return int((self.is_marked(key) and Path(f"{self.path}.{key}").read_text()) or 0)

    def events(self):
        with open(self.path) as file:
            for line in file:
                at, pid, name, key, detail = line.rstrip("\n").split(" ", 4)
                yield Event(float(at), int(pid), name, int(key), detail)
