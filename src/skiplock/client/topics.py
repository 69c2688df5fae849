"""Sending data to every queue that subscribes to a topic."""

from functools import partial
from typing import Any

from skiplock.client.client import Client
from skiplock.client.handle import Handle
from skiplock.errors import InvalidOption
from skiplock.model import validation
from skiplock.model.call import data_call
from skiplock.model.options import SendOptions
from skiplock.model.record import NewJob, Origin
from skiplock.model.serialization import ANY
from skiplock.store import subscriptions


class Publication:
    """One `publish` call: the steps that its blocking and async forms share."""

    def __init__(self, client: Client, topic: str, data: object, options: SendOptions) -> None:
        self._client = client
        self.connection = options.pop("connection", None)
        if "*" in (topic := validation.name("topic", topic)):
            raise validation.refuse("topic", "a name without *, which is for subscriptions", topic)
        owner = f"publishing {topic!r}"
        if "queue" in options:
            raise InvalidOption(f"{owner}: leave out queue, since subscriptions decide the queues.")
        # A placeholder queue name. The space keeps it from matching a real queue.
        call = data_call(owner, f"topic {topic}", None, data, options)
        if call._links:
            raise InvalidOption(f"{owner}: an output is only for a workflow's calls.")
        call._job.origin = Origin(topic=topic).dump()
        job = client.pipeline.hooked(call)
        # Read the remote tasks now, since the queues are known only inside the operation.
        finish = partial(client.pipeline.finished, call=call, remote=client.remote_tasks.current())
        put, notification = client.sources.put, client.notification("")
        self.operation = subscriptions.publish, topic, job, finish, put, notification

    def stored(self, jobs: list[tuple[NewJob, int]]) -> list[Handle[Any]]:
        self._client.wake_here("")
        return [Handle.of(self._client, id, ANY, job, self.connection) for job, id in jobs]
