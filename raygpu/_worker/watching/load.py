"""A packed trial's side of packing: it tells what it holds and how fast it goes, and keeps to its changing cap."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable

import psutil

from raygpu._core.events import FROM_WORKERS, Check, Load
from raygpu._core.plan import Plan
from raygpu._devices import nvml
from raygpu._worker.checking import probe
from raygpu._worker.context import context

_FIRST_S, _EVERY_S = 0.2, 1.0


class Gauge:
    def __init__(self, plan: Plan, check: Check, reports: Callable[[], int]) -> None:
        self._plan, self._check, self._device, self._reports = plan, check, check.devices[0], reports
        self._first = self._allocations()
        self._peak = 0
        self._overhead: int | None = None

    def watch(self, stopped: threading.Event) -> None:
        pause_s = _FIRST_S
        while self._plan.mailbox and not stopped.wait(pause_s):
            pause_s = _EVERY_S
            with contextlib.suppress(Exception):
                for cap in self._plan.mailbox.exchange(FROM_WORKERS, self._read(), self._plan.key):
                    self._keep_to(cap)

    def _read(self) -> Load:
        """The peak is kept here, as the user's code may reset torch's."""
        self._look_outside_torch()
        self._peak = max(self._peak, probe.allocator(self._device.ordinal, "reserved_bytes").get("peak", 0))
        allocations, process = max(self._allocations() - self._first, 0), psutil.Process()
        on_host = sum(map(_private_memory, [process, *process.children(recursive=True)]))
        return Load(self._check.attempt, time.time(), self._peak, self._overhead, allocations, self._reports(), on_host)

    def _allocations(self) -> int:
        return probe.allocator(self._device.ordinal, "allocation").get("allocated", 0)

    def _look_outside_torch(self) -> None:
        before = probe.allocator(self._device.ordinal, "reserved_bytes")
        holders = nvml.refreshed(self._device.card).holders
        held = sum(each.used or 0 for each in holders if os.getpid() in (each.pid, *each.parents))
        # Memory that torch took or freed during the reading would pass for another library's.
        if held and before == probe.allocator(self._device.ordinal, "reserved_bytes"):
            self._overhead = max(held - before.get("current", 0), 0)

    def _keep_to(self, cap: int | None) -> None:
        if cap != context.cap:
            context.cap, cuda = cap, sys.modules["torch"].cuda
            total = cuda.get_device_properties(self._device.ordinal).total_memory
            cuda.set_per_process_memory_fraction(min(max(cap / total, 0), 1.0) if cap else 1.0, self._device.ordinal)


def _private_memory(process: psutil.Process) -> int:
    """Libraries and Ray's object store are shared, so one more trial does not take them again."""
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0
