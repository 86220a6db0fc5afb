"""What a process does when Ray gives it a guarded call: ask for a plan, check, and begin or make way."""

from __future__ import annotations

import os
import pickle
import sys
import uuid
from dataclasses import dataclass, replace
from typing import Any

import ray

from raygpu._core.events import Failed
from raygpu._core.plan import Library, Plan
from raygpu._core.tasks.calls import Arrived, Call
from raygpu._devices import libcuda
from raygpu._ray import job, private, store
from raygpu._ray.task_mailbox import TaskMailbox
from raygpu._tasks import to_driver
from raygpu._tasks.context import context
from raygpu._worker import check as worker
from raygpu._worker import diagnosis, driver_api, numbering, probe, work
from raygpu._worker.context import context as worker_context
from raygpu._worker.usage import GPU_LIBRARIES
from raygpu.errors import RayGpuError, error_for


@dataclass(frozen=True)
class Submission:
    call: Call
    retry_exceptions: Any = ()


class _Asks(type):
    def __instancecheck__(cls, error: object) -> bool:
        task_id, errors = context.may_retry
        return task_id == ray.get_runtime_context().get_task_id() and isinstance(error, errors)


class Retryable(Exception, metaclass=_Asks):
    """The user's retry_exceptions, for as long as the user's own retries last. Ray asks in the worker."""


class _Tries:
    """Ray counts every process that has got a call. Those that ended before its code began are raygpu's."""

    def __init__(self, call: Call) -> None:
        self._key, self.all = f"moves/{call.key}", private.earlier_attempts()
        self.moves = (store.get(self._key) or 0) if self.all else 0
        self.left = call.retries - (self.all - self.moves) if call.retries >= 0 else sys.maxsize
        """Of the user's, once this one has begun."""

    def count_as_a_move(self) -> None:
        """It is stored beforehand, as a process whose check hangs is killed."""
        store.put(self._key, self.moves + 1)

    def take_back(self) -> None:
        if self.moves:
            store.put(self._key, self.moves)
        else:
            store.delete(self._key)


class Task:
    """Around the user's function. It is a class, since a generator would add frames to the user's traceback."""

    def __init__(self, uses_torch: bool, submission: Submission) -> None:
        self._uses_torch, self._submission = uses_torch, submission

    def __enter__(self) -> None:
        context.may_retry, tries = (None, ()), _Tries(self._submission.call)
        if tries.left < 0:
            raise ray.exceptions.WorkerCrashedError
        if not _may_begin(self._submission.call, tries, self._uses_torch):
            sys.exit(0)  # Ray retries
        if tries.left:
            context.may_retry = ray.get_runtime_context().get_task_id(), self._submission.retry_exceptions
        self._call = work.call()
        self._call.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._call.__exit__(kind, error, traceback)
        work.finish(
            "failed" if isinstance(error, Exception) else "stopped" if error else "finished", conclusive=not error
        )
        worker_context.passed = worker_context.passed and replace(
            worker_context.passed, task_id=ray.get_runtime_context().get_task_id()
        )


class Constructor:
    """Around an actor's `__init__`."""

    def __init__(self, uses_torch: bool, submission: Submission) -> None:
        self._uses_torch, self._submission = uses_torch, submission

    def __enter__(self) -> None:
        call, tries = self._submission.call, _Tries(self._submission.call)
        if tries.left < 0:
            raise RuntimeError(f"The actor died, and max_restarts={call.retries} allows no further restart.")
        if not _may_begin(call, tries, self._uses_torch):
            os._exit(0)  # Ray takes any orderly end of an actor as final
        if tries.all and tries.all == tries.moves:
            type(ray.get_runtime_context()).was_current_actor_reconstructed = False  # type: ignore[assignment,method-assign]
        self._call = work.call()
        self._call.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._call.__exit__(kind, error, traceback)
        if (passed := worker_context.passed) and passed.monitor:
            passed.monitor.watch_actor()
            if worker_context.machine and _has_only_cpu_torch():
                finding = diagnosis.cpu_only(probe.build(), worker_context.machine)
                worker.post(passed.plan, Failed(worker_context.verdicts[-1].attempt, "run", finding.found, finding))


def _may_begin(call: Call, tries: _Tries, uses_torch: bool) -> bool:
    """False if the call has to move. Raises a RayGpuError if it cannot run anywhere."""
    mailbox, ray_ids = TaskMailbox(to_driver.name("mailbox")), tuple(map(str, ray.get_gpu_ids()))
    passed = worker_context.passed
    is_repeat = bool(context.is_in_call and passed and {each.ray_id for each in passed.devices} == set(ray_ids))
    needs_fresh_process = worker_context.suspects_card or (not is_repeat and _has_other_cards(ray_ids))
    node_id, worker_id = ray.get_runtime_context().get_node_id(), ray.get_runtime_context().get_worker_id()
    arrival = Arrived(
        call, uuid.uuid4().hex, node_id, worker_id, os.getpid(), ray_ids, needs_fresh_process, tries.moves
    )
    context.is_in_call = True
    tries.count_as_a_move()
    answer = mailbox.ask(arrival.token, arrival) or _unattended(call)
    if isinstance(answer, Plan):
        plan = replace(answer, settings=replace(answer.settings, library=_library(answer, uses_torch)))
        if not (faults := worker.check(plan, is_repeat=is_repeat)):
            tries.take_back()
            return True
        arrival = replace(arrival, token=uuid.uuid4().hex, has_failed=True)
        answer = mailbox.ask(arrival.token, arrival) or error_for([each.finding for each in faults])
    if isinstance(answer, RayGpuError):
        raise answer
    return False


def _unattended(call: Call) -> Plan:
    """With the driver gone, the check is still made, and a failure is final."""
    stored = store.get_bytes(to_driver.name("limits"))
    check = context.job.check if context.job else "worker"
    plan = Plan(call.request.gpus, "off" if check == "off" else "subprocess" if check == "subprocess" else "worker")
    return replace(
        plan,
        limits=pickle.loads(stored) if stored else tuple(job.of_job().limits),
        settings=replace(plan.settings, library="driver" if check == "driver" else "torch"),
    )


def _has_other_cards(ray_ids: tuple[str, ...]) -> bool:
    """Ray reuses a process for tasks on any card, and CUDA keeps to those that it saw first."""
    if not (tied := libcuda.initialised_uuids()):
        return False
    uuids = numbering.uuids_of_ray_ids(numbering.this_node_despite_a_hang(), ask_cuda=False)
    own = {uuids.get(each) or "" for each in ray_ids}
    is_reached = own <= set(tied) if private.leaves_mask_alone() else own == set(tied)
    return all(each.startswith("GPU-") for each in own) and not is_reached


def _library(plan: Plan, uses_torch: bool) -> Library:
    if plan.settings.library == "driver":
        return "driver"
    if not driver_api.is_available():
        return "torch"
    if not (uses_torch or "torch" in sys.modules):
        return "driver"
    return (
        "torch"
        if probe.build().has_gpu_support or (uses_torch and sys.modules.keys().isdisjoint(GPU_LIBRARIES))
        else "driver"
    )


def _has_only_cpu_torch() -> bool:
    has_no_other = sys.modules.keys().isdisjoint(GPU_LIBRARIES)
    return "torch" in sys.modules and has_no_other and not probe.build().has_gpu_support
