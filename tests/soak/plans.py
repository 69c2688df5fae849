"""Random workflows as plain values, which producers, handlers and the audit all read."""

import msgspec

from skiplock import Batch

# Each task's weight, and its longest run in leases.
TASKS = {
    "step": (6, 0.02),
    "step_plain": (2, 0.005),
    "ledger_step": (3, 0.001),
    "ledger_step_by_hand": (2, 0.05),
}
CONTINUING = ("step_continues", "ledger_step_continues")
SHAPES = ("chain", "fan", "batch", "tangle")
CALLBACKS = {"completed": "on_success", "failed": "on_failure", "finished": "on_finish"}


class Step(msgspec.Struct, omit_defaults=True):
    key: int
    task: str
    seconds: float
    queue: str
    # It fails until its workflow is retried.
    broken: bool = False
    # The keys of the parents whose outputs it takes, negated if it can do without.
    takes: list[int] = []
    follows: list[int] = []
    when: str = "completed"
    # What it continues as. The last of them gives its result.
    continuation: list["Step"] = []

    @property
    def parents(self):
        return [*map(abs, self.takes), *self.follows]

    @property
    def needs(self):
        return [key for key in self.takes if key > 0] + self.follows * (self.when == "completed")


class Plan(msgspec.Struct):
    shape: str
    steps: list[Step]  # Each after its parents.

    @property
    def wanted(self):
        """The key of the step that gives its result, or a batch's list of them."""
        return self.steps[-1].follows if self.shape == "batch" else self.steps[-1].key


def every(steps):
    for step in steps:
        yield step
        yield from every(step.continuation)


def cleanups(steps):
    """The keys of the steps that a cancel spares, unless it has `cleanup=False`."""
    found = set()
    for step in steps:
        if step.when == "failed" or found.intersection(step.needs):
            found |= {each.key for each in every([step])}
    return found


def value(key, given):
    """What a step returns. It changes if an input is missing or out of place."""
    return (key + sum(n * (each or 0) for n, each in enumerate(given, 2))) % 1_000_003


class Planner:
    def __init__(self, rng, keys, lease):
        self._rng = rng
        self._keys = keys
        self._lease = lease

    def plan(self, shape):
        return Plan(shape, getattr(self, f"_{shape}")(0))

    def _step(self, depth, **edges):
        rng, key = self._rng, next(self._keys)
        queue = rng.choice(["default", "other"])
        if depth < 2 and rng.random() < 0.12:
            continuation = rng.choice([self._chain, self._fan])(depth + 1)
            return Step(key, rng.choice(CONTINUING), 0, queue, continuation=continuation, **edges)
        [task] = rng.choices(list(TASKS), [weight for weight, _ in TASKS.values()])
        seconds = round(rng.random() * TASKS[task][1] * self._lease, 4)
        return Step(key, task, seconds, queue, rng.random() < 0.05, **edges)

    def _chain(self, depth):
        steps = [self._step(depth)]
        for _ in range(self._rng.randrange(4)):
            steps.append(self._step(depth, takes=[steps[-1].key]))
        return steps

    def _fan(self, depth):
        root = self._step(depth)
        middle = [self._step(depth, takes=[root.key]) for _ in range(self._rng.randint(2, 6))]
        return [root, *middle, self._step(depth, takes=[step.key for step in middle])]

    def _batch(self, depth):
        members = [self._step(depth) for _ in range(self._rng.randint(1, 6))]
        keys = [step.key for step in members]
        return members + [self._step(depth, follows=keys, when=when) for when in CALLBACKS]

    def _tangle(self, depth):
        rng, steps = self._rng, []
        for _ in range(rng.randint(3, 8)):
            parents = [step.key for step in rng.sample(steps, min(len(steps), rng.randrange(4)))]
            split = rng.randint(0, len(parents))
            takes, follows = (
                [key * rng.choice([1, 1, -1]) for key in parents[:split]],
                parents[split:],
            )
            when = rng.choice(list(CALLBACKS)) if follows else "completed"
            steps.append(self._step(depth, takes=takes, follows=follows, when=when))
        return [*steps, self._step(depth, takes=[-step.key for step in steps])]


def prepare(app, steps, given=(), *, follow=True):
    """Each step's call, by key. A step that takes no outputs gets `given`."""
    calls = {}
    for step in steps:
        outputs = [calls[k].output if k > 0 else calls[-k].output_or_none for k in step.takes]
        data = {"key": step.key, "given": outputs or list(given)}
        if step.continuation:
            data["continuation"] = msgspec.json.encode(step.continuation).decode()
        else:
            data |= {"seconds": step.seconds, "broken": step.broken}
        calls[step.key] = call = app.prepare(step.queue, data, task=step.task)
        if follow and step.follows:
            call.after(*(calls[key] for key in step.follows), when=step.when)
    return calls


def compose(app, plan):
    """What to enqueue, and each step's call."""
    calls = prepare(app, plan.steps, follow=plan.shape != "batch")
    if plan.shape != "batch":
        return calls[plan.wanted], calls
    callbacks = {CALLBACKS[step.when]: calls[step.key] for step in plan.steps if step.follows}
    return Batch([calls[key] for key in plan.wanted], **callbacks), calls
