"""`raygpu.get_device()`: the checked device of the work that is running now."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

import ray

from raygpu._check import selection, worker
from raygpu._check.order import Order
from raygpu._check.worker import Checked
from raygpu.errors import error_for

if TYPE_CHECKING:
    import torch

open_algorithms: list[Checked] = []
"""The RLlib algorithms that this process has built itself and not stopped, oldest first."""
_checking = threading.Lock()
_calling: ContextVar[Checked | None] = ContextVar("the algorithm whose method is running", default=None)


@contextlib.contextmanager
def calling(algorithm: Checked) -> Iterator[None]:
    token = _calling.set(algorithm)
    try:
        yield
    finally:
        _calling.reset(token)


def get_device() -> torch.device:
    """The checked device of this worker: its first GPU, or the CPU if the run chose that.

    In a process that no raygpu wrapper started, the GPU that Ray assigned is checked first, and has to be one that
    `raygpu.init` allowed. A process that holds none gets `not-assigned`, never the CPU in silence.
    """
    import torch

    with _checking:
        checked = _of_algorithm() or worker.for_this_work()
        if checked is None:
            limits = selection.of_job().limits if ray.is_initialized() else []
            if faults := worker.check(Order(gpus=1, pins=tuple(limits))):
                raise error_for([fault.finding for fault in faults])
            checked = worker.current
    assert checked is not None
    return torch.device("cuda", checked.seats[0].ordinal) if checked.seats else torch.device("cpu")


def _of_algorithm() -> Checked | None:
    """A driver has no device of its own, so between calls it goes by its newest algorithm."""
    checked = _calling.get()
    if checked is None and open_algorithms and ray.is_initialized():
        checked = open_algorithms[-1] if ray.get_runtime_context().worker.mode != ray.WORKER_MODE else None
    # With remote learners the algorithm's GPUs are in other processes.
    return checked if checked and (checked.seats or not checked.order.gpus) else None
