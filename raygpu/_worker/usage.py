"""Whether a worker has put anything on its cards since the check.

Torch's allocator proves use. Its silence proves disuse only if nothing else could have done the work.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Sequence

import psutil

from raygpu._core.events import Device, Use
from raygpu._devices import nvml
from raygpu._devices.nvml import Card
from raygpu._devices.sizes import MIB
from raygpu._worker import probe

EARLY_REPORTS = 3
"""How many reports a worker makes before an untouched card counts against it."""

_FIRST_POLL_S, _LAST_POLL_S = 0.2, 2.0
_NOISE = 4 * MIB
_CHILD_CPU_S = 0.3  # less than any program needs to start CUDA
_GPU_LIBRARIES = (
    "cupy jax tensorflow numba.cuda pycuda cudf cuml xgboost lightgbm catboost onnxruntime paddle warp taichi faiss"
).split()

_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=lambda: _forks.append(None))


class Meter:
    """Watches from a background thread, which ends as soon as torch has used every card."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._baseline = [_counters(device.ordinal) for device in devices]
        self._used = [False] * len(devices)
        self._grew = [False] * len(devices)
        self._least: list[int | None] = [None] * len(devices)
        self._children_s, self._forks = _children_cpu_s(), len(_forks)
        self._pids = psutil.pids()
        self._stopped = threading.Event()

    def watch(self, progress: Callable[[], int], early: Callable[[], None]) -> None:
        """Start looking. `early` is called once, if a card is still untouched after the first few reports."""
        self._look()

        def loop() -> None:
            pause, told = _FIRST_POLL_S, False
            while not self._stopped.wait(pause) and not self._look():
                pause = min(pause * 1.01, _LAST_POLL_S)
                if not told and progress() >= EARLY_REPORTS:
                    told = True
                    early()

        threading.Thread(target=loop, name="raygpu-meter", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def read(self) -> tuple[Use, ...]:
        self._look()
        elsewhere = not all(self._used) and (self._had_helper() or any(name in sys.modules for name in _GPU_LIBRARIES))
        uses = []
        for position, device in enumerate(self._devices):
            now = _counters(device.ordinal)
            if self._used[position]:
                uses.append(Use("yes", now[2] or None))
            else:
                was_reset = now[0] < self._baseline[position][0]
                blind = self._least[position] is None and not self._baseline[position][0]
                uses.append(Use("unknown" if elsewhere or was_reset or blind or self._grew[position] else "no"))
        return tuple(uses)

    def _had_helper(self) -> bool:
        """Whether a child may have done the work, or be about to."""
        forked = len(_forks) > self._forks
        if _runs_a_program(self._pids) or (forked and not probe.is_started()):
            return True
        # Once CUDA has started here, a forked child (a DataLoader's) cannot use it.
        return _children_cpu_s() - self._children_s > _CHILD_CPU_S and not forked

    def _look(self) -> bool:
        for position, device in enumerate(self._devices):
            if self._used[position]:
                continue
            now, baseline = _counters(device.ordinal), self._baseline[position]
            if now[:2] not in (baseline[:2], (0, 0)) or now[2] > baseline[2]:
                self._used[position] = True
            elif (held := _held(nvml.refreshed(device.card))) is not None:
                least = self._least[position]
                self._least[position] = least = held if least is None else min(least, held)
                self._grew[position] |= held > least + _NOISE
        return all(self._used)


def _counters(ordinal: int) -> tuple[int, int, int]:
    """Allocations so far, bytes so far, and the peak. The check's own few show whether they were reset."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    with contextlib.suppress(Exception):  # torch may be half imported, or its context broken
        if cuda and cuda.is_initialized():
            stats = cuda.memory_stats_as_nested_dict(ordinal)  # flattening it takes longer than all the rest
            count, size, reserved = (stats[name]["all"] for name in ("allocation", "allocated_bytes", "reserved_bytes"))
            return count["allocated"], size["allocated"], reserved["peak"]
    return 0, 0, 0


def _held(card: Card) -> int | None:
    """Memory on the card that may be this worker's: all of it, unless NVML's pids are of this namespace."""
    if any(holder.pid == os.getpid() for holder in card.holders):
        return sum(holder.used or 0 for holder in card.holders if _is_ours(holder.pid))
    return None if card.total is None or card.free is None else card.total - card.free


def _is_ours(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return pid == os.getpid() or any(each.pid == os.getpid() for each in psutil.Process(pid).parents())
    return False


def _children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _runs_a_program(earlier_pids: Collection[int]) -> bool:
    """Whether this process has a new child that is more than a fork of it. Ray renames a worker, and its forks."""
    for pid in set(psutil.pids()).difference(earlier_pids):
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(pid)
            command = child.cmdline() if child.ppid() == os.getpid() else []
            if command and command != psutil.Process().cmdline() and not command[0].startswith("ray::"):
                return True
    return False
