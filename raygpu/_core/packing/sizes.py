"""What the latest trials have needed, and so what the next is likely to. Sizes are bytes, without the context."""

from __future__ import annotations

import statistics
from collections.abc import Hashable
from dataclasses import dataclass, field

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
