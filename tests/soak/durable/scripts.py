"""What each durable function does, as plain values that its sender, its code and the audit read."""

import msgspec

# Each function's weight. Only the async ones gather.
FUNCTIONS = {"durable_plain": 48, "durable_async": 50, "durable_in_child": 2}
# A function that ends with "wait" is cancelled there, or is sent a signal that makes it fail.
ENDINGS = {"return": 85, "fail": 10, "wait": 5}

# The weight of each kind of action. The first group are steps, and are named after their tasks.
STEPS = {"compute": 10, "compute_async": 10, "book": 4, "book_async": 4, "relay": 2, "doomed": 1}
IN_BRANCHES = STEPS | {"sleep": 5, "receive": 8, "time_out": 1, "join": 3}
# Among branches, the order of updates and of compensations is not defined.
ACTIONS = IN_BRANCHES | {"emit": 10, "on_failure": 4, "gather": 4}
# The tasks that add their key to the ledger, in a `Transaction`.
WITH_EFFECT = ("book", "book_async", "relay")

# When a signal is sent: before its function is enqueued, as the wait begins, or well into it.
MOMENTS = ("before", "during", "parked")
# In seconds. A function is parked for a wait of more than one.
SHORT_WAIT, LONG_WAIT = 0.05, 1.5
# With their weights. A few steps are slow, so that faults strike in the middle of one.
LONGEST_STEP = {0.05: 92, 1: 8}
# SQLite has one writer at a time.
LONGEST_TRANSACTION = 0.002


class Action(msgspec.Struct, omit_defaults=True):
    key: int
    kind: str
    # How long a step works, or a wait lasts.
    seconds: float = 0
    # If set, the step's first attempt fails after its write, and the next is this much later.
    retry_after: float = 0
    # For each signal that it receives, one of `MOMENTS`.
    moments: list[str] = []
    # The jobs of a join or a compensation, or the branches of a gather.
    jobs: list["Action"] = []
    branches: list[list["Action"]] = []


class Script(msgspec.Struct):
    key: int
    task: str
    actions: list[Action]
    ending: str


def every(actions):
    for action in actions:
        yield action
        for inner in (action.jobs, *action.branches):
            yield from every(inner)


def updates(action, total):
    """What an "emit" emits. Two are equal, which a replay must not take for one."""
    return [[action.key, total], [action.key, total], [action.key, 0]]


class Author:
    def __init__(self, rng, keys):
        self._rng = rng
        self._keys = keys

    def script(self):
        key, task, ending = next(self._keys), self._choose(FUNCTIONS), self._choose(ENDINGS)
        weights = ACTIONS if task == "durable_async" else ACTIONS | {"gather": 0}
        kinds = [self._choose(weights) for _ in range(self._rng.randint(2, 6))]
        if ending != "return":
            kinds += ["on_failure"] * 2
            self._rng.shuffle(kinds)
        if ending == "wait":  # A cancel may drop what has come since the last step.
            kinds.append("compute")
        return Script(key, task, [self._action(kind) for kind in kinds], ending)

    def _choose(self, weights):
        return self._rng.choices(list(weights), list(weights.values()))[0]

    def _action(self, kind):
        rng, action = self._rng, Action(next(self._keys), kind)
        wait = rng.choice([SHORT_WAIT, SHORT_WAIT, LONG_WAIT])
        if kind in STEPS:
            longest = self._choose(LONGEST_STEP)
            if kind in (*WITH_EFFECT, "doomed"):
                longest = LONGEST_TRANSACTION
            action.seconds = round(rng.random() * longest, 4)
            action.retry_after = wait * (rng.random() < 0.15)
        elif kind in ("sleep", "time_out"):
            action.seconds = wait
        elif kind == "receive":
            action.moments = sorted(rng.choices(MOMENTS, k=rng.choice([1, 1, 3])))
        elif kind == "join":
            tasks = rng.choices(["compute", "compute_async", "book"], k=rng.randint(1, 3))
            action.jobs = [self._action(task) for task in tasks]
        elif kind == "on_failure":
            action.jobs = [self._action("book")]
        elif kind == "gather":
            action.branches = [self._branch() for _ in range(rng.randint(2, 3))]
        return action

    def _branch(self):
        return [self._action(self._choose(IN_BRANCHES)) for _ in range(self._rng.randint(1, 2))]
