"""Reading the workers' logs."""

import re

_OF_A_JOB = re.compile(r".*(failed for good|and retries in)")


class Logs:
    def __init__(self, folder):
        self._texts = {path.name: path.read_text() for path in sorted(folder.glob("worker*.log"))}

    def _find(self, pattern):
        return [found for text in self._texts.values() for found in re.findall(pattern, text)]

    def rescued(self):
        return sum(map(int, self._find(r"Rescued (\d+)")))

    def interrupted_for_a_lease(self):
        return len(self._find("cannot confirm its lease"))

    def replaced(self):
        return len(self._find("only a new process ends a hung job"))

    def tracebacks(self):
        """All but those of failed jobs, whose endings the audit judges."""
        for name, text in self._texts.items():
            # A log entry's later lines are indented, so these begin entries.
            for entry in re.split(r"\n(?=\d{4}-|Traceback)", text):
                if "Traceback" in entry and not _OF_A_JOB.match(entry):
                    yield f"{name}: {entry}"
