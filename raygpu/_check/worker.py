"""The check as a Ray worker runs it, before the user's code: assignment, allow-list, then CUDA."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import ray

from raygpu._check import assignment, numbering, probe, variables
from raygpu._check.examine import Examination
from raygpu._check.order import Fault, Message, Order, Outcome, Seat, Usage, VariableSet
from raygpu._check.usage import Meter
from raygpu._check.watchdog import watchdog
from raygpu._devices.environment import set_variables
from raygpu._devices.mask import MASK
from raygpu.errors import RayGpuError

CHECKS = "checks"
"""The mailbox topic for outcomes and usage."""
_THREAD = "a thread"


@dataclass(frozen=True)
class Checked:
    """A check that this process has passed."""

    order: Order
    seats: tuple[Seat, ...] = ()
    meter: Meter | None = None
    task_id: str | None = None
    """Set where the check holds for one task only, as Ray may give this process other work afterwards."""


current: Checked | None = None
verdicts: list[Outcome] = []
"""What the last check came to, for a run whose mailbox has lost it."""
at_stop: list[Callable[[], None]] = []
"""Called when a trial ends, since Ray ends its process without running exit handlers."""
_watch: variables.Watch | None = None


class CheckFailed(Exception):
    """Stops a process whose check has failed, or its parent. Its arguments are the outcomes."""

    def __str__(self) -> str:
        return "a GPU check failed"


def require_passed() -> None:
    if current is None:
        raise CheckFailed(*verdicts)


def last_verdicts(_: object = None) -> list[Outcome]:
    return verdicts


def for_this_work() -> Checked | None:
    """The check that was made for the worker, actor or task that is running now."""
    if current is None or current.task_id is None:
        return current
    has_same_cards = {seat.ray_id for seat in current.seats} == set(map(str, ray.get_gpu_ids()))
    return current if has_same_cards and _task_id() in (current.task_id, _THREAD) else None


def _task_id() -> str | None:
    """None in an actor, which keeps its cards. A task's own threads have no id, so they go by their cards."""
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if context is None or context.worker.mode != ray.WORKER_MODE or context.get_actor_id():
        return None
    return context.get_task_id() if threading.current_thread() is threading.main_thread() else _THREAD


def check(order: Order, progress: Callable[[], int] = lambda: 0) -> list[Fault]:
    """Carry out an order, and post the outcome. `progress` counts the worker's reports so far."""
    global current, _watch
    finish()
    current = None
    verdicts.clear()
    if _watch:
        _watch.restore()
    was_started = probe.is_started()
    if order.gpus:
        outcome = _Check(order).run()
        if not outcome.faults:
            current = Checked(order, outcome.seats, Meter(outcome.seats), None if order.mailbox else _task_id())
            if order.watch_use and current.meter:
                current.meter.watch(progress, tell_usage)
        conclude(order, outcome)
    else:
        set_variables({MASK: ""})
        current = Checked(order)
    if current and order.mailbox:
        _watch = variables.Watch(
            lambda name, value: post(order, VariableSet(order.key, order.role, name, value)),
            current.seats,
            check_started_cuda=probe.is_started() and not was_started,
        )
    return [fault for each in verdicts for fault in each.faults]


def check_for_verdicts(order: Order) -> list[Outcome]:
    check(order)
    return verdicts


def conclude(order: Order, outcome: Outcome) -> None:
    verdicts.append(outcome)
    post(order, outcome)


def tell_usage(*, final: bool = False, conclusive: bool = True) -> None:
    if current and current.meter:
        order = current.order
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
    conclude(order, replace(opening(order), state="done", seats=seats, faults=tuple(map(Fault, error.findings))))


def post(order: Order, message: Message) -> None:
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
            machine = numbering.this_node()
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
        with watchdog(self._order.needs.timeout_s):
            yield

    def _tell(self, state: Any, note: str = "", **changes: Any) -> None:
        self._outcome = replace(self._outcome, state=state, **changes)
        post(self._order, replace(self._outcome, note=note))

    def _done(self, faults: list[Fault], **changes: Any) -> Outcome:
        seconds = time.time() - self._outcome.start
        return replace(self._outcome, state="done", faults=tuple(faults), check_s=seconds, **changes)


def __getattr__(name: str) -> object:
    """Checkpoints of raygpu 0.1.0 may hold code that finds `get_device` here."""
    if name != "get_device":
        raise AttributeError(name)
    return import_module("raygpu").get_device
