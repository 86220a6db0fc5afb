"""The check as a Ray worker runs it, before the user's code: assignment, allow-list, then CUDA."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import ray

from raygpu._check import assignment, probe
from raygpu._check.examine import Examination
from raygpu._check.order import Fault, Order, Outcome, Seat, Usage
from raygpu._check.usage import Meter
from raygpu._devices.machine import Machine
from raygpu._devices.mask import MASK
from raygpu.errors import RayGpuError, error_for

if TYPE_CHECKING:
    import torch

CHECKS = "checks"
"""The mailbox topic for outcomes and usage."""


@dataclass(frozen=True)
class Checked:
    """A check that this process has passed."""

    order: Order
    seats: tuple[Seat, ...] = ()
    meter: Meter | None = None


current: Checked | None = None
at_stop: list[Callable[[], None]] = []
"""Called when a trial ends, since Ray ends its process without running exit handlers."""


class CheckFailed(Exception):
    """Stops a process whose check has failed, or its parent. The findings travel by the mailbox."""


def require_passed() -> None:
    if current is None:
        raise CheckFailed("this process failed its GPU check")


def get_device() -> torch.device:
    """The checked device of this worker: its first GPU, or the CPU if the run chose that.

    In a process that no raygpu wrapper started, the GPU that Ray assigned is checked first.
    A process that holds none gets `not-assigned`, never the CPU in silence.
    """
    import torch

    if current is None and (faults := check(Order(gpus=1))):
        raise error_for([fault.finding for fault in faults])
    assert current is not None
    return torch.device("cuda", current.seats[0].ordinal) if current.seats else torch.device("cpu")


def check(order: Order, progress: Callable[[], int] = lambda: 0) -> list[Fault]:
    """Carry out an order, and post the outcome. `progress` counts the worker's reports so far."""
    global current
    finish()
    current = None
    if not order.gpus:
        os.environ[MASK] = ""
        current = Checked(order)
        return []
    outcome = _Check(order).run()
    if not outcome.faults:
        begin(order, outcome.seats, progress)
    post(order, outcome)
    return list(outcome.faults)


def begin(order: Order, seats: tuple[Seat, ...], progress: Callable[[], int] = lambda: 0) -> Checked:
    """Note that this process has passed its check, and start measuring its use of the cards."""
    global current
    meter = Meter(seats)
    current = Checked(order, seats, meter)
    if order.watch_use:
        meter.watch(progress, tell_usage)
    return current


def tell_usage(*, final: bool = False, conclusive: bool = True) -> None:
    if current and current.meter:
        order = current.order
        with contextlib.suppress(ray.exceptions.RayError):  # the run may be over
            post(order, Usage(order.key, order.role, current.meter.read(), final, conclusive))


def finish(*, conclusive: bool = True) -> None:
    """The work that the last check was for has ended."""
    global current
    if current and current.meter:
        current.meter.stop()
        tell_usage(final=True, conclusive=conclusive)
        current = replace(current, meter=None)


def end_trial(*, conclusive: bool) -> None:
    finish(conclusive=conclusive)
    for callback in list(at_stop):
        callback()


def give_up(order: Order, error: RayGpuError) -> None:
    """Post a fault that came to light after the check, while the work was being set up."""
    seats = current.seats if current else ()
    post(order, replace(opening(order), state="done", seats=seats, faults=tuple(map(Fault, error.findings))))


def post(order: Order, message: Outcome | Usage) -> None:
    if order.mailbox is not None:
        order.mailbox.post(CHECKS, message)


def opening(order: Order) -> Outcome:
    """The outcome of a check that this process is about to begin."""
    node_id = ray.get_runtime_context().get_node_id() if ray.is_initialized() else ""
    host = socket.gethostname()
    return Outcome(order.key, order.role, host, node_id, os.getpid(), "calling", time.time(), min(order.gpus, 1))


class _Check:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._outcome = opening(order)

    def run(self) -> Outcome:
        order = self._order
        if not ray.is_initialized():
            return self._done([Fault(assignment.not_assigned(order.gpus, 0))])
        with self._guard():
            machine = Machine.here(os.environ.get(MASK))
        seats, faults = assignment.take_seats(machine, order)
        visible = assignment.visible_entries()
        sees_others = visible is None or len(visible) > len(seats)
        self._tell("waiting", seats=tuple(seats), sees_others=sees_others, driver=machine.inventory.driver)
        if faults:
            return self._done(faults)

        examination = Examination(machine, seats, order.needs, assignment.allow_list(order.pins))
        if order.mode == "off" or not probe.is_started():
            too_full = examination.await_memory(lambda note: self._tell("waiting", note=note))
            if order.mode == "off":  # with no CUDA call to decide, NVML has to
                return self._done(too_full)
        if order.mode == "subprocess" or order.isolate:
            faults = examination.in_children()
        if order.mode == "worker" and not faults:
            faults = examination.in_process(self._guard, sees_others=sees_others)
        return self._done(faults, seats=tuple(examination.seats), torch=examination.build.version)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        if self._order.mailbox is None:  # a process that raygpu did not start is not raygpu's to end
            yield
            return
        self._tell("calling")
        with probe.watchdog(self._order.needs.timeout_s):
            yield

    def _tell(self, state: Any, note: str = "", **changes: Any) -> None:
        self._outcome = replace(self._outcome, state=state, **changes)
        post(self._order, replace(self._outcome, note=note))

    def _done(self, faults: list[Fault], **changes: Any) -> Outcome:
        seconds = time.time() - self._outcome.start
        return replace(self._outcome, state="done", faults=tuple(faults), check_s=seconds, **changes)
