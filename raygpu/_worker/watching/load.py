"""A packed trial's side of packing: it tells what it holds and how fast it goes, and keeps to its changing cap."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from raygpu._core.events import FROM_WORKERS, Check, Load
from raygpu._core.plan import Plan
from raygpu._worker import allocator
from raygpu._worker.context import context

_FIRST_S, _EVERY_S = 0.2, 1.0


class Gauge:
    """It tells only what no other process can know. One reader for each node has NVML's figures and the host's."""

    def __init__(self, plan: Plan, check: Check, reports: Callable[[], int]) -> None:
        self._plan, self._attempt, self._ordinal, self._reports = plan, check.attempt, check.devices[0].ordinal, reports
        self._first = allocator.known(self._ordinal).allocations or 0
        self._peak: int | None = None

    def watch(self, stopped: threading.Event) -> None:
        pause_s = _FIRST_S
        while self._plan.mailbox and not stopped.wait(pause_s):
            pause_s = _EVERY_S
            with contextlib.suppress(Exception):
                for cap in self._plan.mailbox.exchange(FROM_WORKERS, self._read(), self._plan.key):
                    if cap != context.cap:
                        context.cap = cap
                        allocator.set_cap(self._ordinal, cap)

    def _read(self) -> Load:
        """The peak is kept here, as the user's code may reset torch's."""
        allocations = 0
        if now := allocator.statistics(self._ordinal):
            self._peak = max(self._peak or 0, now.reserved_peak)
            allocations = int(now.has_allocated) if now.allocations is None else max(now.allocations - self._first, 0)
        return Load(self._attempt, time.time(), self._peak, allocations, self._reports())
