"""A Sentry transport that keeps what it is given, in memory or in a file."""

import json
import logging

import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport


class Recorder(Transport):
    """With a path, nothing is written until a flush, as with a transport that has a thread."""

    def __init__(self, path=None):
        super().__init__()
        self.path, self.items = path, []

    def capture_envelope(self, envelope):
        self.items += [(item.type, json.loads(item.get_bytes())) for item in envelope.items]

    def flush(self, timeout, callback=None):
        if self.path:
            items, self.items = self.items, []
            with open(self.path, "a") as file:
                file.writelines(json.dumps(item) + "\n" for item in items)

    @classmethod
    def read(cls, path):
        recorder = cls()
        recorder.items = [json.loads(line) for line in path.read_text().splitlines()]
        return recorder

    @property
    def events(self):
        return [body for kind, body in self.items if kind == "event"]

    @property
    def spans(self):
        """Each span by its name, in the same form from every release of the SDK."""
        sentry_sdk.flush()
        found = []
        for kind, body in self.items:
            if kind == "transaction":
                found.append({**body["contexts"]["trace"], "name": body["transaction"]})
                found += [{**span, "name": span["description"]} for span in body["spans"]]
            elif kind == "span":
                found += body["items"]
        return found


def init(recorder, *integrations, **options):
    logs = LoggingIntegration(event_level=logging.ERROR)
    sentry_sdk.init(transport=recorder, integrations=[logs, *integrations], **options)


def raised(event):
    return [(each["type"], each["value"]) for each in event["exception"]["values"]]


def frames(event):
    return event["exception"]["values"][-1]["stacktrace"]["frames"]
