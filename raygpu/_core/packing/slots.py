"""One trial's place on a card, and what has been measured of it and of earlier trials. Sizes are in bytes."""

from __future__ import annotations

import statistics
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from raygpu._core.capacity import CardKey, Request
from raygpu._core.events import Load
from raygpu._devices.sizes import MIB

_STEADY_S = 2.0
_NOISE = 0.02
_OTHER_LIBRARY = 64 * MIB  # what is more than that outside torch is work, not a context that has grown
_LATEST = 32
_OUTLIERS = 8  # one trial in this many may be larger than expected: its restart costs less than room for all would


@dataclass
class Sizes:
    on_card: dict[Hashable, int] = field(default_factory=dict)
    growths: dict[Hashable, float] = field(default_factory=dict)
    """By what factor trials have grown after they had seemed to be at their peak."""
    on_host: dict[Hashable, int] = field(default_factory=dict)
    expected: int | None = None
    """None until a trial has been measured."""
    typical: int = 0

    def note(self, unit: Hashable, size: int, *, growth: float = 1, on_host: int = 0) -> None:
        for values, value in ((self.on_card, size), (self.growths, growth), (self.on_host, on_host)):
            values[unit] = max(values.pop(unit, 0), value)  # type: ignore[assignment]
            if len(values) > _LATEST:
                del values[next(iter(values))]
        ordered = sorted(self.on_card.values())
        self.expected, self.typical = ordered[-1 - len(ordered) // _OUTLIERS], statistics.median_low(ordered)

    @property
    def smallest(self) -> int:
        return min(self.on_card.values(), default=0)

    @property
    def growth(self) -> float:
        return max(self.growths.values(), default=1)

    @property
    def host_memory(self) -> int:
        return max(self.on_host.values(), default=0)


class Grant(NamedTuple):
    """The room for a trial that ran out of memory: what it is known to need, and what it is to have."""

    needed: int
    wanted: int


class Seen(NamedTuple):
    """What the reader on a trial's node last saw of its process and children. The time is by that node's clock."""

    time: float
    on_card: int | None
    """With its context. None where NVML does not show its pid."""
    on_host: int


@dataclass(eq=False)
class Slot:
    unit: Hashable
    request: Request
    given_cap: int | None = None
    """What gpu_memory comes to on this kind of card."""
    card: CardKey | None = None
    promised: int = 0
    """The least that has been kept for it since it was placed. That much is certain to be there."""
    load: Load | None = None
    size: int = 0
    """Its peak, with `outside_torch` and without the context."""
    outside_torch: int = 0
    seen: Seen | None = None
    is_measured: bool = False
    """Its size has stood still for a moment."""
    steady_size: int | None = None
    """Its size, if that stood still while it was seen to work. One that only waits may be loading its data."""
    _grew: Load | None = None

    def begin(self, unit: Hashable) -> None:
        """The next trial in the same process."""
        self.unit, self.load, self.seen, self._grew = unit, None, None, None
        self.size, self.is_measured, self.steady_size = 0, False, None

    @property
    def is_at_work(self) -> bool:
        return self.load is not None and (self.load.allocations > 0 or self.outside_torch > _OTHER_LIBRARY)

    @property
    def host_memory(self) -> int:
        return self.seen.on_host if self.seen else 0

    def measure(self, load: Load, context: int) -> None:
        self.load, on_card = load, self.seen.on_card if self.seen else None
        if load.peak is None and on_card is None:
            return
        if self.seen and on_card is not None and load.time >= self.seen.time:  # so the peak covers all that is torch's
            self.outside_torch = max(on_card - (load.peak or 0) - context, 0)
        size = max(self.size, (load.peak or 0) + self.outside_torch)
        if self._grew is None or size > self.size * (1 + _NOISE):
            self._grew = load if self.is_at_work else None
        self.size = size
        is_still = self._grew is not None and load.time - self._grew.time >= _STEADY_S
        has_worked = self._grew is not None and is_still and load.allocations > self._grew.allocations
        if self.seen is None or load.time < self.seen.time:  # other libraries may hold any amount
            return
        self.is_measured |= is_still or load.reports > 0
        if self.steady_size is None and (has_worked or (load.reports > 0 and self.is_at_work)):
            self.steady_size = size
