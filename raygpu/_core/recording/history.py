"""Readings over time in a bounded size: when the steps run out, each two become one."""

from __future__ import annotations

from raygpu._devices.nvml import Level
from raygpu.report import History

_FIRST_STEP_S = 2.0


class Series:
    """It fills `history`, whose steps have the mean utilisation and the most memory."""

    def __init__(self, start: float, most_steps: int) -> None:
        self.history, self._start, self._most_steps = History(step_s=_FIRST_STEP_S), start, most_steps
        self._steps: list[tuple[float, int, int | None]] = []
        """The sum of the percents, their count, and the memory."""

    def add(self, time: float, level: Level) -> None:
        history = self.history
        while (index := int(max(time - self._start, 0) / history.step_s)) >= self._most_steps:
            self._steps = [_joined(*self._steps[n : n + 2]) for n in range(0, len(self._steps), 2)]
            history.step_s *= 2
            history.utilization = list(map(_mean, self._steps))
            history.memory = [memory for _, _, memory in self._steps]
        missing = index + 1 - len(self._steps)
        self._steps += [(0, 0, None)] * missing
        history.utilization += [None] * missing
        history.memory += [None] * missing
        step = _joined(self._steps[index], (level.utilization or 0, level.utilization is not None, level.memory))
        self._steps[index], history.utilization[index], history.memory[index] = step, _mean(step), step[2]


def _joined(*steps: tuple[float, int, int | None]) -> tuple[float, int, int | None]:
    totals, counts, memories = zip(*steps, strict=True)
    return sum(totals), sum(counts), max((each for each in memories if each is not None), default=None)


def _mean(step: tuple[float, int, int | None]) -> int | None:
    return round(step[0] / step[1]) if step[1] else None
