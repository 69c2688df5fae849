"""Skiplock, with handlers that do something."""

from decimal import Decimal

from benchmarks.adapters.orders import SAMPLES, Prices, get_prices, logger
from skiplock import Inject, Retry, Skiplock


class Adapter:
    def __init__(self, url, seen, *, work, sample="order"):
        self.jobs, self.sample = Skiplock(url), SAMPLES[sample]()
        model, made = type(self.sample), self.sample

        async def typical(order: model, prices: Prices = Inject(get_prices)) -> Decimal:
            seen(order)
            logger.info("Priced order %s", order.id)
            return prices.with_tax(order.total())

        def typical_def(order: model, prices: Prices = Inject(get_prices)) -> Decimal:
            seen(order)
            logger.info("Priced order %s", order.id)
            return prices.with_tax(order.total())

        async def result(text: str) -> model:
            seen(text)
            return made

        async def log(text: str) -> None:
            seen(text)
            logger.info("Priced order %s", made.id)

        async def once(text: str) -> None:
            seen(text)

        async def fail(text: str) -> None:
            seen(text)
            raise ValueError(f"Order {made.id} has no address")

        functions = typical, typical_def, result, log, once, fail
        function = next(each for each in functions if each.__name__ == work)
        # A job that fails is due again only after the drain.
        retry = {"once": Retry(attempts=1), "fail": Retry(delay=3600)}.get(work)
        self.task = self.jobs.task(function, name="task", **{"retry": retry} if retry else {})
        self.takes_model = work.startswith("typical")

    def install(self):
        self.jobs.migrate()

    def enqueue_many(self, texts):
        values = [self.sample] * len(texts) if self.takes_model else texts
        self.jobs.enqueue_many(map(self.task.prepare, values))

    def prepare(self):
        self.task.prepare(self.sample)

    def round_trip(self):
        """What Pydantic alone needs to show that a value comes back equal."""
        sample = self.sample
        if type(sample).model_validate_json(sample.model_dump_json(by_alias=True)) != sample:
            raise AssertionError("The sample did not come back equal.")

    def work(self):
        self.jobs.worker().run()
