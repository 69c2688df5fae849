"""huey on SQLite, as durable as Skiplock: WAL with synchronous = FULL."""

from huey import SqliteHuey


class Adapter:
    def __init__(self, url, seen, **consumer):
        self.huey = SqliteHuey(filename=url.removeprefix("sqlite:///"), fsync=True)
        self.consumer = consumer

        @self.huey.task()
        def task(text):
            seen(text)

        self.enqueue = task

    def install(self):
        pass  # Opening the file did.

    def enqueue_many(self, texts):
        for text in texts:
            self.enqueue(text)

    def work(self):
        self.huey.create_consumer(**self.consumer).run()
