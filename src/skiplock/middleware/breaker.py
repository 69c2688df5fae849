"""`CircuitBreaker`: middleware that pauses calls to a failing service."""

import threading
from collections.abc import Iterator
from time import monotonic
from weakref import WeakKeyDictionary

import msgspec

from skiplock.model import validation
from skiplock.model.outcome import deciding
from skiplock.model.validation import Duration
from skiplock.outcome import Cancel, Fail, Snooze
from skiplock.worker import log
from skiplock.worker.context import running
from skiplock.worker.execution.execution import Execution
from skiplock.worker.execution.invoke import PerWorker, Throttled

Errors = type[BaseException] | tuple[type[BaseException], ...]


class _Circuit(msgspec.Struct):
    failures: int = 0
    # While it is open: when a trial may start, and whether one is running.
    trial_at: float | None = None
    trying: bool = False
    # The calls that began since it last opened. The results of older calls are out of date.
    calls: set[Execution] = msgspec.field(default_factory=set)


class CircuitBreaker(PerWorker):
    """Middleware that stops a worker from calling a handler that keeps failing.

    After `failures` failed calls in a row, the worker makes no call for `recovery`, and then makes
    one trial call. Jobs that are held back use no attempt. Tasks that share a breaker share its
    count. It does not work with `executor="process"`.

    Args:
        failures: The number of failed calls in a row that opens the circuit.
        recovery: How long the circuit stays open, as seconds or a timedelta.
        on: The exception class, or tuple of classes, that counts as a failure. Timeouts always
            count. `Fail`, `Snooze` and `Cancel` count only if they are named here.

    Raises:
        InvalidOption: An argument is invalid.
    """

    def __init__(self, failures: int = 5, recovery: Duration = 60, on: Errors = Exception) -> None:
        self._failures = validation.integer(1, 10**9)("CircuitBreaker: failures", failures)
        self._recovery = validation.positive_duration("CircuitBreaker: recovery", recovery)
        self._on = validation.exception_kinds("CircuitBreaker: on", on)
        self._lock = threading.Lock()
        self._circuits: WeakKeyDictionary[object, _Circuit] = WeakKeyDictionary()

    def __call__(self) -> Iterator[None]:
        execution = running("CircuitBreaker")
        with self._lock:
            circuit = self._circuits.setdefault(execution.worker, _Circuit())
            # A thread past its timeout may never return.
            hung = [each for each in circuit.calls if each.interruption == "timeout"]
        for each in hung:
            self._record_call(circuit, each, True)
        with self._lock:
            if circuit.trial_at is not None:
                if circuit.trying:
                    raise Throttled(min(self._recovery, 1))
                if (left := circuit.trial_at - monotonic()) > 0:
                    raise Throttled(left)
                circuit.trying = True
            circuit.calls.add(execution)
        raised = None
        try:
            yield
        except BaseException as error:
            raised = type(deciding(error))
            raise
        finally:
            self._record_call(circuit, execution, self._has_failed(execution, raised))

    def _has_failed(self, execution: Execution, raised: type[BaseException] | None) -> bool | None:
        """Return whether the call failed, or None if it says nothing about the service."""
        if execution.interruption:
            return execution.interruption == "timeout" or None
        if raised:
            return self._counts(raised) or None
        marked = (execution.marked or {}).values()
        if execution.undecided() or any(each.state == "completed" for each in marked):
            return False
        return any(map(self._counts, execution.marked_errors)) or None

    def _counts(self, error: type[BaseException]) -> bool:
        # These concern one job and not the service, so they count only if `on` names them.
        own = Snooze | Cancel | Fail
        return any(
            issubclass(error, kind) and issubclass(error, own) <= issubclass(kind, own)
            for kind in self._on
        )

    def _record_call(self, circuit: _Circuit, execution: Execution, failed: bool | None) -> None:
        with self._lock:
            if execution not in circuit.calls:
                return
            circuit.calls.remove(execution)
            was_trial, circuit.trying = circuit.trying, False
            if failed is None:
                return
            circuit.failures = circuit.failures + 1 if failed else 0
            opens = circuit.failures >= self._failures
            circuit.trial_at = monotonic() + self._recovery if opens else None
            if opens:
                circuit.calls.clear()
        title = execution.definition.title
        if opens:
            log.warning("The circuit breaker of %s is open for %g s.", title, self._recovery)
        elif was_trial:
            log.info("The circuit breaker of %s has closed.", title)
