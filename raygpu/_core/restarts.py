"""The policy for faults in mid-run: is the work restarted, and if not, why not? It is pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from raygpu._core.plan import Work
from raygpu._core.policy import CardKey
from raygpu.errors import Finding, RayGpuError, error_for

_STRIKES = 2
_CANNOT_RESUME = (
    "It was not restarted: the code saves checkpoints and never asks for one, so it would begin again and could push "
    "them out. They are kept. To resume, load get_checkpoint() from ray.train or ray.tune at the start of the function."
)
_TAINTED = (
    "It was not restarted, as nobody knows since when the card has computed wrongly. "
    "Do not trust this attempt's results or checkpoints; run it again."
)


@dataclass(frozen=True)
class NextStep:
    """With neither a restart nor an error, whatever happened is the user's own, and Ray deals with it."""

    restart: bool = False
    error: RayGpuError | None = None
    ray_may_retry: bool = False
    """Whether the user's max_failures applies to the error."""


@dataclass(frozen=True)
class Cause:
    """Why work has to end, through no fault of its code."""

    findings: Sequence[Finding]
    taints_results: bool = False
    """The work came to its end on a card that computes wrongly."""


class Restarts:
    def __init__(self, max_restarts: int) -> None:
        self._most = max_restarts
        self.counts: Counter[Hashable] = Counter()
        """By unit."""
        self._strikes: Counter[CardKey] = Counter()

    def left(self, unit: Hashable) -> int:
        return self._most - self.counts[unit]

    def decide(self, unit: Hashable, work: Work, cause: Cause, how_to_resume: str) -> NextStep:
        if work.has_saved and cause.taints_results:
            return NextStep(error=error_for(cause.findings, _TAINTED))
        if work.has_saved and not work.can_resume:
            return NextStep(error=error_for(cause.findings, _CANNOT_RESUME))
        if self.left(unit) <= 0:
            note = f"max_restarts={self._most} allows no further restart. {how_to_resume}"
            return NextStep(error=error_for(cause.findings, note), ray_may_retry=True)
        self.counts[unit] += 1
        return NextStep(restart=True)

    def strike(self, cards: Collection[CardKey]) -> set[CardKey]:
        """For cards that ended work with a hardware error, and then passed. Returns those that keep doing so."""
        self._strikes.update(cards)
        return {card for card in cards if self._strikes[card] >= _STRIKES}

    def finished_on(self, cards: Collection[CardKey]) -> None:
        for card in cards:
            del self._strikes[card]
