"""Manual claims, for programs that fetch jobs in their own loop instead of running a worker."""

from collections.abc import Iterable, Sequence
from functools import partial
from time import monotonic, sleep
from typing import Any

from skiplock.client.client import Client
from skiplock.client.enqueue import Declarations
from skiplock.client.remote_tasks import Lookup
from skiplock.db.connection import StoreConnection
from skiplock.errors import ClaimLost, InvalidOption
from skiplock.model import outcome, validation
from skiplock.model.encryption import stored_result
from skiplock.model.job import Job, check_failure, guard_errors, secrets_of
from skiplock.model.limiters import load_uses
from skiplock.model.options import Policy
from skiplock.model.outcome import Outcome
from skiplock.model.record import Record
from skiplock.model.serialization import shape_for_value
from skiplock.model.validation import Duration
from skiplock.store import endings, leases, maintenance, manifests, polling, unique_keys
from skiplock.store.limits import limiters
from skiplock.store.workflows.maintenance import maintain

# A queue with limits may be busy: its jobs are being sorted, or another process is claiming them.
# A fetch tries again if the wait is this short, until its timeout.
_SHORT_WAIT = 0.005
_FETCH_TIMEOUT = 2


class Claim:
    """The right to run one job once, from `Queue.fetch`.

    A claim lasts for its lease, which `touch` renews. After the lease expires, the next worker or
    `fetch` to notice fails the attempt. The job's `timeout` does not apply.

    Attributes:
        job: The claimed job.
    """

    def __init__(self, client: Client, record: Record, policy: Policy, lease: float) -> None:
        self._client = client
        self._record = record
        self._policy = policy
        self._lease = lease
        self._fetched_at = monotonic()
        self.job: Job[Any] = Job(record, client.codebook)

    def __repr__(self) -> str:
        return f"<Claim {self.token}>"

    @property
    def token(self) -> str:
        """Text from which `Skiplock.claim` rebuilds this claim, in any process."""
        return f"{self._record.id}.{self._record.claim}"

    @property
    def cancelled(self) -> bool:
        """Whether the job had been cancelled as of the last `touch`. If so, call `release`."""
        return bool(self._record.cancelling)

    def touch(self, lease: Duration | None = None) -> None:
        """Renew the lease, and refresh `cancelled`.

        Args:
            lease: How long the claim lasts from now, as seconds or a timedelta. Defaults to the
                lease that the claim was made with.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
            InvalidOption: `lease` is not a positive duration.
        """
        lease = self._lease if lease is None else validation.positive_duration("lease", lease)
        record = self._record
        if not (stored := self._client.run(leases.touch, record.id, record.claim, lease)):
            raise _lost([record.id])
        record.cancelling = stored.cancelling

    async def atouch(self, lease: Duration | None = None) -> None:
        """Renew the lease, and refresh `cancelled`.

        Args:
            lease: How long the claim lasts from now, as seconds or a timedelta. Defaults to the
                lease that the claim was made with.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
            InvalidOption: `lease` is not a positive duration.
        """
        await self._client.off_loop(self.touch, lease)

    def complete(self, result: object = None, *, connection: object = None) -> None:
        """Complete the job. In a transaction, this takes effect when that commits.

        Args:
            result: The job's result.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
            InvalidPayload: The result cannot be stored.
        """
        self._client.run_on(connection, settle_all, [self._completed(result)])

    async def acomplete(self, result: object = None, *, connection: object = None) -> None:
        """Complete the job. In a transaction, this takes effect when that commits.

        Args:
            result: The job's result.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
            InvalidPayload: The result cannot be stored.
        """
        await self._client.arun_on(connection, settle_all, [self._completed(result)])

    def fail(self, error: BaseException, *, connection: object = None) -> None:
        """Treat the job as if its handler had raised an error, so that its retry policy applies.

        Args:
            error: The exception. `Fail`, `Cancel`, `Snooze` and `RetryAfter` work as in a handler.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
            UsageError: `error` is not an exception.
        """
        self._client.change(connection, settle_all, [self._raised(error)])

    async def afail(self, error: BaseException, *, connection: object = None) -> None:
        """Treat the job as if its handler had raised an error, so that its retry policy applies.

        Args:
            error: The exception. `Fail`, `Cancel`, `Snooze` and `RetryAfter` work as in a handler.
            connection: Your database connection or session, to join its transaction. By default the
                call joins the running handler's `Transaction`, if there is one. False always
                commits at once.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
            UsageError: `error` is not an exception.
        """
        await self._client.achange(connection, settle_all, [self._raised(error)])

    def release(self) -> None:
        """Return the job to its queue without using an attempt, or end it if it is `cancelled`.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
        """
        record = self._record
        end = outcome.cancelled(record, self._policy) if self.cancelled else None
        self._client.change(None, settle_all, [end or outcome.handed_back(record)])

    async def arelease(self) -> None:
        """Return the job to its queue without using an attempt, or end it if it is `cancelled`.

        Raises:
            ClaimLost: The job has ended, or has been given to someone else.
        """
        await self._client.off_loop(self.release)

    def _completed(self, result: object) -> Outcome:
        record, shape, stored = self._record, shape_for_value(result), None
        if result is not None:
            stored = stored_result(record, self._client.codebook, shape.encode(result), shape)
        return outcome.completed(record, self._policy, stored)

    def _raised(self, error: BaseException) -> Outcome:
        check_failure(error)
        record, codebook = self._record, self._client.codebook
        guard_errors(record, codebook, secrets_of([record], codebook, self._policy.secret))
        return outcome.raised(record, self._policy, error, monotonic() - self._fetched_at)


def fetch(client: Client, queue: str, count: int, lease: float) -> list[Claim]:
    if monotonic() >= client.maintain_at:
        caught_up = client.run(_maintain, client)
        client.maintain_at = monotonic() + 1 if caught_up else 0
    client.run(maintenance.promote)
    client.run(endings.expire, [], [queue], client.task_policies)
    client.run(_release_readable, queue, client.code)
    keys_outcome = partial(_keys_outcome, client.code, client.remote_tasks.current())
    of_limiters = client.code.limiters, client.code.lacks_keys, keys_outcome
    code = leases.FetchingCode(client.task_policies, client.codebook, *of_limiters)
    args = queue, count, lease, client.declared, code
    deadline = monotonic() + _FETCH_TIMEOUT
    while True:
        jobs, again_in, settled = client.run(leases.fetch, *args)
        if settled:
            client.wake_all(None)
        if jobs or again_in > _SHORT_WAIT or monotonic() > deadline:
            return [Claim(client, record, policy, lease) for record, policy in jobs]
        sleep(again_in)


def _keys_outcome(
    code: Declarations, remote: Lookup, job: Record, policy: Policy
) -> Outcome | None:
    """A job that lacks its keys gets them or, without its task's code, is set aside."""
    if code.task_info(job.queue, job.task):
        return code.keys_outcome(job, policy)
    uses, info = load_uses(job.limiters), remote(job.queue, job.task)
    return (
        outcome.set_aside(job, "") if uses.pending or (info and uses.lacks(info.limiters)) else None
    )


async def _release_readable(db: StoreConnection, queue: str, code: Declarations) -> None:
    """Release the jobs that another process set aside for lack of a codec or a task of this app."""
    for key, missing in (await polling.blocked_on(db)).items():
        if missing.queue == queue and not missing.refused_by:
            has_codec = missing.codec and not code.codebook.lacks(missing.codec)
            if has_codec or (not missing.codec and code.task_info(queue, missing.task)):
                await maintenance.release(db, key)


async def _maintain(db: StoreConnection, client: Client) -> bool:
    """Run maintenance, since there may be no worker. Return True if no work remains."""
    reclaimed = await leases.reclaim(db, client.task_policies)
    done = [reclaimed, await maintenance.prune(db), await unique_keys.prune(db)]
    await limiters.prune(db, maintenance.BATCH_SIZE)
    _, more = await maintain(db)
    db.dialect.has_old_workers = await manifests.has_old_workers(db)
    return not more and all(each.total() < maintenance.BATCH_SIZE for each in done)


def rebuild(client: Client, token: str, lease: float) -> Claim:
    parts = token.split(".") if isinstance(token, str) and token.isascii() else []
    if len(parts) != 2 or not all(part.isdigit() and len(part) < 19 for part in parts):
        raise validation.refuse("token", "the token of a claim, such as '42.1'", token)
    job_id, number = map(int, parts)
    if not (found := client.run(leases.resume, job_id, number, client.task_policies)):
        raise _lost([job_id])
    return Claim(client, *found, lease)


def completions(claims: Iterable[Claim]) -> list[Outcome]:
    outcomes = {}
    for claim in claims:
        if not isinstance(claim, Claim):
            raise InvalidOption(f"complete_many takes claims from fetch(), got {claim!r}.")
        outcomes[claim.token] = claim._completed(None)
    return list(outcomes.values())


async def settle_all(db: StoreConnection, outcomes: Sequence[Outcome]) -> bool:
    if lost := await leases.settle_all(db, outcomes):
        raise _lost(lost)
    return True


def _lost(ids: Sequence[int]) -> ClaimLost:
    return ClaimLost(
        f"The claim on job {', '.join(map(str, ids[:10]))} is lost: its lease expired, or the "
        "job was already settled. Nothing was written."
    )
