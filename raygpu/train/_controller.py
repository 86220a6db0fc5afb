"""What runs inside Train's controller: placing each worker group, and checking it before NCCL starts.

The controller is an actor that serves one run, and Ray pickles its arguments one by one. So the three objects
that it is given find their shared state in this module.
"""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import ray
from ray.train.v2._internal.execution import callback as callbacks
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.failure_handling import FailureDecision
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision
from ray.train.v2.api.exceptions import ControllerError

from raygpu._check import worker
from raygpu._check.order import Outcome
from raygpu._check.usage import EARLY_REPORTS
from raygpu._cluster import fit
from raygpu._cluster.fit import Request
from raygpu._cluster.journal import Relay
from raygpu._cluster.shipping import shipped
from raygpu._cluster.supervisor import NOT_STARTED, Supervisor, Terms
from raygpu.errors import RayGpuError
from raygpu.train import _private
from raygpu.train._scaling import request_for, shared_ranks

_PATIENCE_S = 5.0  # after which the controller gets its loop back, so that it can hear a Ctrl-C
_POLL_S = 0.25
_USAGE_WAIT_S = 5.0
_KEPT = "Checkpoints are kept: mend the fault and run again with the same name and storage_path."

_ReplicaCallback: Any = getattr(callbacks, "ReplicaGroupCallback", type("NoReplicas", (), {}))
_guard: Guard


class _Again(Exception):
    """Start the worker group again, at no cost to the user's max_failures."""


def cause_of(error: BaseException) -> BaseException:
    while isinstance(error, ControllerError):
        error = error.controller_failure
    return error


@contextlib.contextmanager
def _quietly() -> Any:
    """The controller logs a traceback for any exception but its own."""
    try:
        yield
    except (RayGpuError, _Again) as error:
        raise ControllerError(error) from None


def _has_checkpoint() -> bool:
    return get_train_context().get_checkpoint() is not None


@dataclass
class Guard(
    callbacks.ControllerCallback,
    callbacks.WorkerGroupCallback,
    _ReplicaCallback,  # type: ignore[misc]
    callbacks.ReportCallback,
):
    terms: Terms
    scaling: Any
    nccl: bool

    def after_controller_start(self, train_run_context: Any) -> None:
        global _guard
        _guard = self
        self.supervisor = Supervisor(self.terms, Relay(self.terms.mailbox))
        self.not_before, self.must_yield = 0.0, False
        self.open_request: Request | None = None
        self._group: Any = None
        self._workers: Any = None
        self._key = ""
        self._reports = 0
        self._has_run = self._succeeded = self._resumed = False
        module, _, name = _private.PLACEMENT_GROUP.partition(":")
        setattr(import_module(module), name, self._place)

    def _place(self, bundles: Any, strategy: str = "PACK", bundle_label_selector: Any = None, **options: Any) -> Any:
        placer = self.supervisor.placer
        if self._group is not None:
            placer.give_back(self._group)
        request = Request(bundles, strategy, bundle_label_selector or (), options)
        if self.open_request not in (None, request):
            placer.withdraw(self.open_request)
        self.open_request = request
        with _quietly():
            self._group = self.supervisor.obtain(request, _PATIENCE_S)
            if self._group is None:
                raise _Again
        self.open_request = None
        return self._group

    def after_worker_group_start(self, worker_group: Any) -> None:
        self._workers, self._reports, self._succeeded = worker_group, 0, False
        self._key = self._check(worker_group)
        with contextlib.suppress(ray.exceptions.RayError):  # a worker's death is Ray's to deal with
            self._resumed = ray.get(worker_group.execute_single_async(0, _has_checkpoint))

    def after_replica_group_start(self, replica_group: Any) -> None:
        self._check(replica_group)

    def _check(self, group: Any) -> str:
        order = self.supervisor.order(self.scaling.resources_per_worker.get("GPU", 0))
        count = len(group)
        futures = [
            group.execute_single_async(
                rank, shipped(worker.check_for_verdicts), replace(order, role=f"worker {rank + 1} of {count}")
            )
            for rank in range(count)
        ]
        with _quietly():
            while ray.wait(futures, num_returns=count, timeout=_POLL_S)[1] and not self.supervisor.is_stuck(order.key):
                self.supervisor.pump()
            for future in ray.wait(futures, num_returns=count, timeout=0)[0]:
                with contextlib.suppress(ray.exceptions.RayError):
                    self.supervisor.hear(ray.get(future))
            outcomes = self.supervisor.outcomes(order.key, ended=True)
            if not any(outcome.faults for outcome in outcomes):
                ray.get(futures)  # a worker that died outside a CUDA call is Ray's to deal with
                self._refuse_shared(outcomes)
            least = request_for(self.scaling, self.scaling.min_workers)
            delay_s = self.supervisor.judge("start", outcomes, least, _KEPT if self._has_run else NOT_STARTED)
            if delay_s is not None:
                self.not_before, self.must_yield = time.monotonic() + delay_s, True
                raise _Again
        self._has_run = True
        return order.key

    def _refuse_shared(self, outcomes: list[Outcome]) -> None:
        cards = [seat.card for outcome in outcomes for seat in outcome.seats]
        uuids = [card.uuid for card in cards if card.uuid and not card.is_divided]
        if self.nccl and len(set(uuids)) < len(uuids):
            raise shared_ranks(f"two workers were given {next(each for each in uuids if uuids.count(each) > 1)}")

    def after_report(self, training_report: Any, metrics: Any) -> None:
        self._reports += 1
        if self._reports == EARLY_REPORTS and self.terms.spec.if_unused != "ignore":
            self._workers.execute_async(worker.tell_usage)

    def after_worker_group_poll_status(self, worker_group_status: Any) -> None:
        self._succeeded = worker_group_status.finished and not worker_group_status.errors
        with _quietly():
            self.supervisor.pump()

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        # A group that resumed from a checkpoint may have had no work left.
        conclusive = self._succeeded and (self._reports >= EARLY_REPORTS or not self._resumed)
        futures = worker_group.execute_async(worker.finish, conclusive=conclusive)
        ray.wait(futures, num_returns=len(futures), timeout=_USAGE_WAIT_S)
        with contextlib.suppress(RayGpuError):  # the workers must be shut down; the driver reads this from the report
            self.supervisor.pump()
        self.supervisor.evidence.ended(self._key)

    async def before_controller_shutdown(self) -> None:
        self.supervisor.close()

    def before_controller_abort(self) -> None:
        self.supervisor.placer.close(keep_lent=True)  # Ray is about to end the workers, and then their group


class FailurePolicy:
    """Ray's policy, except that it neither counts nor prints raygpu's own faults."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def make_decision(self, training_failed_error: Any) -> Any:
        cause = cause_of(training_failed_error)
        if isinstance(cause, _Again | RayGpuError):
            return FailureDecision.RETRY if isinstance(cause, _Again) else FailureDecision.RAISE
        return self._inner.make_decision(training_failed_error=training_failed_error)


class ScalingPolicy:
    """Ray's policy, held back while the cards are busy or resting, and held to the cards that are usable."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def make_decision_for_non_running_worker_group(self) -> Any:
        if _guard.must_yield:  # the controller hears a Ctrl-C only while it has nothing to do
            _guard.must_yield = False
            return NoopDecision()
        decision = self._clamped(self._inner.make_decision_for_non_running_worker_group())
        supervisor, request = _guard.supervisor, _guard.open_request
        supervisor.placer.poll()
        if not isinstance(decision, ResizeDecision):  # an elastic run that is short of its minimum
            request = request_for(_guard.scaling, _guard.scaling.min_workers)
        elif request is None or len(request.bundles) != decision.num_workers or supervisor.placer.is_ready(request):
            pause_s = _guard.not_before - time.monotonic()
            if pause_s <= _PATIENCE_S:
                time.sleep(max(pause_s, 0))
                return decision
            request = None
        try:
            supervisor.mind_the_wait([request] if request else [])
        except RayGpuError:  # only an error from starting a group is sure to be handled, so it is raised again there
            return ResizeDecision(_guard.scaling.min_workers, self._inner.scaling_config._resources_per_worker_not_none)
        time.sleep(_POLL_S)  # before Ray 2.56 the controller itself does not pause
        return NoopDecision()

    def make_decision_for_running_worker_group(self, worker_group_state: Any, worker_group_status: Any) -> Any:
        decision = self._inner.make_decision_for_running_worker_group(
            worker_group_state=worker_group_state, worker_group_status=worker_group_status
        )
        decision = self._clamped(decision)
        is_same = isinstance(decision, ResizeDecision) and decision.num_workers == worker_group_state.num_workers
        return NoopDecision() if is_same else decision

    @staticmethod
    def _clamped(decision: Any) -> Any:
        """An elastic run counts every card that Ray has."""
        scaling = _guard.scaling
        if not isinstance(decision, ResizeDecision) or scaling.min_workers == scaling.max_workers:
            return decision
        pool, one = _guard.terms.pool, request_for(scaling, 1)
        pool.refresh()
        room = fit.slots(pool.nodes(), one.bundles[0], strategy=one.strategy)
        return replace(decision, num_workers=max(min(decision.num_workers, room), scaling.min_workers))
