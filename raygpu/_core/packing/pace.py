"""How many trials a card may run at once before they go no faster in total.

The limit rises in steps, and each step is judged by the trials' own progress. Utilisation only sets the size of a
step: NVML counts any time in which a kernel runs, however little of the card that kernel uses.
"""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

MOST_AT_ONCE = 64

_BUSY_PERCENT = 90
_LONGEST_STEP = 4
_LEAST_GAIN = 0.15  # what one more trial has to add, as a share of what each did before
_LEAST_S, _LEAST_STEPS, _RECENT_S = 2.0, 8, 10.0
_PATIENCE_S = 5.0  # for the speed at a new limit to show
_FIRST_HOLD_S, _LONGEST_HOLD_S = 60.0, 3600.0


@dataclass(frozen=True)
class Span:
    """What one trial did between two of its samples."""

    trial: Hashable
    end: float
    seconds: float
    at_once: int
    """How many trials were at work on the card."""
    steps: tuple[int, int]
    """torch's allocations, which follow its work closely; and reports, for code that allocates nothing."""


class Pace:
    def __init__(self, limit: int = 1) -> None:
        self.limit = self.proven = limit
        """`proven` is the limit to go back to, should the present one not pay."""
        self.finished = 0
        """The trials that have ended since the limit changed."""
        self._spans: deque[Span] = deque(maxlen=20 * MOST_AT_ONCE)
        self._before: list[Span] = []
        self._raised_at = self._hold_until = 0.0
        self._full_at: float | None = None
        self._hold_s = _FIRST_HOLD_S

    def add(self, span: Span) -> None:
        self._spans.append(span)
        while self._spans[0].end < span.end - _RECENT_S:
            self._spans.popleft()

    def update(self, now: float, measured: int, percent: int | None, *, is_wanted: bool) -> str | None:
        """Returns the reason, if the limit changes. `is_wanted` says that only the limit keeps a trial waiting."""
        is_full = measured + self.finished >= self.limit
        if self.limit > self.proven:
            self._full_at = (self._full_at or now) if is_full else None
            if (gain := self._gain()) is not None and gain < _LEAST_GAIN:
                tried, self._hold_until = self.limit, now + self._hold_s
                self._hold_s = min(2 * self._hold_s, _LONGEST_HOLD_S)
                self._set(self.proven)
                return f"with up to {tried}, they went no faster in total"
            may_show = gain is None and _has_steps(self._before)
            if self._full_at is None or (may_show and now < self._full_at + _PATIENCE_S):
                return None
            self.proven = self.limit
        if not (is_full and is_wanted) or now < self._hold_until or self.limit >= MOST_AT_ONCE:
            return None
        if percent is not None and percent >= _BUSY_PERCENT and not _has_steps(self._spans):
            return None  # the card is busy, and nothing could show that more would pay
        if self._hold_s > _FIRST_HOLD_S:  # a longer step has failed
            step = 1.5
        else:
            step = 2 if percent is None or percent >= _BUSY_PERCENT else min(100 / max(percent, 1), _LONGEST_STEP)
        self._before, self._raised_at = list(self._spans), now
        self._set(min(max(int(self.limit * step), self.limit + 1), MOST_AT_ONCE))
        return "" if percent is None else f"the card was {percent}% busy"

    def _set(self, limit: int) -> None:
        self.limit, self.finished, self._full_at = limit, 0, None

    def _gain(self) -> float | None:
        """Trials differ in speed, so each is compared with itself. Only short ones have to stand for each other."""
        after = [each for each in self._spans if each.end > self._raised_at and each.at_once > self.proven]
        old, new = _by_trial(self._before), _by_trial(after)
        gains = [gain for trial in old if (gain := _gain(old[trial], new[trial])) is not None]
        if gains:
            return statistics.median(gains)
        return None if self._full_at is None else _gain(self._before, after)


def _by_trial(spans: Iterable[Span]) -> dict[Hashable, list[Span]]:
    trials = defaultdict(list)
    for each in spans:
        trials[each.trial].append(each)
    return trials


def _has_steps(spans: Sequence[Span]) -> bool:
    return _seconds(spans) >= _LEAST_S and any(_steps(spans, kind) >= _LEAST_STEPS for kind in (0, 1))


def _seconds(spans: Sequence[Span]) -> float:
    return sum(each.seconds for each in spans)


def _steps(spans: Sequence[Span], kind: int) -> int:
    return sum(each.steps[kind] for each in spans)


def _gain(before: Sequence[Span], after: Sequence[Span]) -> float | None:
    """1 if the added trials went as fast as the others had, 0 if the total stayed the same. None if it is unknown."""
    if not _has_steps(before) or _seconds(after) < _LEAST_S:
        return None
    kind = 0 if _steps(before, 0) >= _LEAST_STEPS else 1
    old, new = (_steps(spans, kind) / _seconds(spans) for spans in (before, after))
    few, many = (sum(each.at_once * each.seconds for each in spans) / _seconds(spans) for spans in (before, after))
    if not new or old * _seconds(after) < _LEAST_STEPS:  # it is doing something else, or too little time has passed
        return None
    return (new / old * many - few) / (many - few) if many - few >= 0.5 else None
