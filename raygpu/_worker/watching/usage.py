"""Whether a worker has put anything on its cards since the check.

Torch's allocator proves use. Its silence proves disuse only if nothing else could have done the work.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from raygpu._core.events import Device, Use
from raygpu._devices import nvml
from raygpu._devices.activity import is_ours
from raygpu._devices.libraries import GPU_LIBRARIES
from raygpu._devices.nvml import Card
from raygpu._devices.sizes import MIB
from raygpu._worker.checking import probe
from raygpu._worker.watching.children import Children

EARLY_REPORTS = 3
"""How many reports a worker makes before an untouched card counts against it."""

_NOISE = 4 * MIB


@dataclass
class _Metered:
    device: Device
    baseline: tuple[int, int, int]
    is_used: bool = False
    least: int | None = None
    growth: int = 0
    """`least` and `growth` are of the memory that NVML shows."""
    readings: int = 0
    was_busy: bool = False

    def use(self, *, elsewhere: bool, has_library: bool) -> Use:
        now = _counters(self.device.ordinal)
        if self.is_used:
            return Use("yes", now[2] or None)
        was_reset = now[0] < self.baseline[0]
        is_blind = self.least is None and (has_library or not self.baseline[0])
        # A library that is only imported leaves no trace. One that ran has loaded kernels, or has kept the card busy.
        has_trace = self.growth > _NOISE or (has_library and bool(self.growth or self.was_busy))
        return Use("unknown" if elsewhere or was_reset or is_blind or has_trace else "no")


class Meter:
    def __init__(self, devices: Sequence[Device], *, sees_others: bool = False) -> None:
        self._sees_others = sees_others
        self._cards = [_Metered(device, _counters(device.ordinal)) for device in devices]
        self.children = Children()

    def allocations(self) -> list[int]:
        return [_counters(each.device.ordinal)[0] for each in self._cards]

    def strays(self) -> tuple[int, ...]:
        """The ordinals of other cards on which torch has allocated. Ranks of a group see each other's."""
        if not (self._sees_others and probe.is_started()):
            return ()
        own = [each.device.ordinal for each in self._cards]
        return tuple(n for n in range(sys.modules["torch"].cuda.device_count()) if n not in own and _counters(n)[0])

    def peaks(self) -> list[int | None]:
        self._by_torch()
        return [(_counters(each.device.ordinal)[2] or None) if each.is_used else None for each in self._cards]

    def saw_utilization(self, position: int, percent: float | None) -> None:
        """The first reading may show the check's own kernel."""
        if percent is not None:
            card = self._cards[position]
            card.was_busy, card.readings = card.was_busy or bool(card.readings and percent), card.readings + 1

    def read(self) -> tuple[Use, ...]:
        elsewhere = not self.look() and (nvml.is_stuck() or self.children.may_have_used_gpu(self._holders()))
        has_library = any(name in sys.modules for name in GPU_LIBRARIES)
        return tuple(each.use(elsewhere=elsewhere, has_library=has_library) for each in self._cards)

    def child_holds_card(self) -> bool:
        """Or may hold one. A child that only logs or loads data does not."""
        holders = self._holders()
        if ours := set(filter(is_ours, holders)):
            return ours != {os.getpid()}
        # NVML shows the host's pids, or none.
        return len(holders) != probe.is_started() and self.children.may_have_used_gpu(holders)

    def _holders(self) -> set[int]:
        return {holder.pid for each in self._cards for holder in nvml.refreshed(each.device.card).holders}

    def _by_torch(self) -> bool:
        for each in (each for each in self._cards if not each.is_used):
            now = _counters(each.device.ordinal)
            each.is_used = now[:2] not in (each.baseline[:2], (0, 0)) or now[2] > each.baseline[2]
        return all(each.is_used for each in self._cards)

    def look(self) -> bool:
        """Whether torch has used every card. Until it has, NVML's memory is watched for use by something else."""
        if self._by_torch():
            return True
        self.children.look()
        for each in (each for each in self._cards if not each.is_used):
            if (held := _held(nvml.refreshed(each.device.card))) is not None:
                each.least = held if each.least is None else min(each.least, held)
                each.growth = max(each.growth, held - each.least)
        return False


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
        return sum(holder.used or 0 for holder in card.holders if is_ours(holder.pid))
    return None if card.total is None or card.free is None else card.total - card.free
