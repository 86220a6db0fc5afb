"""`raygpu.get_device()`: the checked device of the work that is running now."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

import ray

from raygpu._core.plan import Plan
from raygpu._ray import job, private
from raygpu._worker import check as worker
from raygpu._worker.context import Passed, context
from raygpu.errors import error_for

if TYPE_CHECKING:
    import torch

_checking = threading.Lock()
_calling: ContextVar[Passed | None] = ContextVar("the algorithm whose method is running", default=None)


@contextlib.contextmanager
def calling(algorithm: Passed) -> Iterator[None]:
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
            limits = job.of_job().limits if ray.is_initialized() else []
            if faults := worker.check(Plan(gpus=1, limits=tuple(limits))):
                raise error_for([fault.finding for fault in faults])
            checked = context.passed
    assert checked is not None
    return torch.device("cuda", checked.devices[0].ordinal) if checked.devices else torch.device("cpu")


get_device.__module__ = "raygpu"


def _of_algorithm() -> Passed | None:
    """A driver has no device of its own, so between calls it goes by its newest algorithm."""
    checked = _calling.get()
    if checked is None and context.algorithms and ray.is_initialized() and not private.is_worker():
        checked = context.algorithms[-1]
    # With remote learners the algorithm's GPUs are in other processes.
    return checked if checked and (checked.devices or not checked.plan.gpus) else None
