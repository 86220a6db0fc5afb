"""The record of a run: `.gpu_report` on each wrapper, and `raygpu-report.json` in the run's folder."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from raygpu._devices.sizes import CONTEXT_ALLOWANCE, GIB, MIB, exact_size, rough_size
from raygpu.errors import FAULTS, Finding, Outcome, listed, printable
from raygpu.spec import GpuSpec

FILE_NAME = "raygpu-report.json"
FORMAT_VERSION = 2
MAX_BYTES = GIB  # a sweep of 100,000 trials takes about 50 MB
_HEADROOM = 1.2
_STEP = 256 * MIB

_Time = Annotated[float, Field(ge=0, le=1e11)]
_Bytes = Annotated[int, Field(ge=0, le=1 << 60)]


def refuse_large(size: int) -> None:
    """Raise ValueError for a report of more bytes than any run writes."""
    if size > MAX_BYTES:
        raise ValueError(f"it is larger than {exact_size(MAX_BYTES)}, the limit for a report")


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @field_validator("findings", check_fields=False)
    @classmethod
    def _known_codes(cls, findings: list[Finding]) -> list[Finding]:
        if unknown := [finding.code for finding in findings if finding.code not in FAULTS]:
            raise ValueError(f"unknown fault code {unknown[0]!r}")
        return findings


class CardUse(_Record):
    """One card that an attempt held. Sizes are in bytes."""

    device: int | str
    uuid: str | None = None
    model: str | None = None
    total_memory: _Bytes | None = None
    peak_memory: _Bytes | None = None
    used: Literal["yes", "no", "unknown"] = "unknown"
    utilization: Annotated[float, Field(ge=0, le=100)] | None = None
    """Mean percent. None where the card was shared, or NVML did not say."""


class Attempt(_Record):
    """One process's try at being a worker or trial. Times are Unix seconds."""

    worker: str
    node: str
    node_id: str = ""
    pid: int | None = None
    cards: list[CardUse] = []
    share: float = 1
    retries: int = 0
    """Failed checks of the same worker that came just before this attempt."""
    check_s: float | None = None
    findings: list[Finding] = []
    start: _Time
    end: _Time | None = None
    torch: str | None = None
    driver: str | None = None
    started: bool = True
    """Whether the user's code ran: this check passed, and so did those of the workers that start with it."""
    outcome: Outcome | None = None
    """None for an attempt that ended under format 1, which did not record how."""
    restarts: int = 0
    """Restarts of the same trial, Train run or RLlib role before this attempt."""
    calls: Annotated[int, Field(ge=1)] = 1
    """More than one where this stands for a stretch of tasks or actors that went alike."""

    @model_validator(mode="after")
    def _from_format_1(self) -> Attempt:
        if self.outcome is None:
            self.outcome = "not-started" if not self.started else "running" if self.end is None else None
        return self


class RunRecord(_Record):
    """One call of `fit()`, or the life of one algorithm."""

    start: _Time
    end: _Time | None = None
    status: Literal["running", "finished", "failed", "interrupted"] = "running"
    plan: str = ""
    findings: list[Finding] = []
    """What ended the run, or drew a warning."""


class GpuReport(_Record):
    """Which worker ran on which card, and what went wrong. A restored run adds to it."""

    format_version: int = FORMAT_VERSION
    spec: GpuSpec
    versions: dict[str, str] = {}
    runs: list[RunRecord] = []
    attempts: list[Attempt] = []

    @classmethod
    def parse(cls, text: bytes | str) -> GpuReport:
        """Read a stored report. Raises ValueError, with a plain message, for a damaged or newer one."""
        refuse_large(len(text))
        try:
            data: Any = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is damaged, or not JSON: {error}") from None
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise ValueError("it has no format_version, so it is not a raygpu report")
        if version > FORMAT_VERSION:
            raise ValueError(f"it has format {version} and this raygpu reads up to {FORMAT_VERSION}; upgrade raygpu")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise ValueError(printable(f"it is damaged: {where[:200]}: {first['msg'][:500]}")) from None

    def summary(self) -> list[str]:
        """A few lines on the cards used, the faults met and the memory needed."""
        passed = [attempt for attempt in self.attempts if attempt.started and attempt.cards]
        by_node: dict[tuple[str, str], dict[int | str, None]] = {}
        for attempt in passed:
            by_node.setdefault((attempt.node, attempt.node_id), {}).update({c.device: None for c in attempt.cards})
        places = [
            f"GPU {listed(sorted(cards, key=lambda each: (len(str(each)), str(each))), 16)} on {node}"
            for (node, _), cards in by_node.items()
        ]
        lines = [f"{_who_ran(passed)} ran on {listed(places, 4, '; ')}."] if passed else []
        if failed := _tally(
            (each.findings[0].code, each) for each in self.attempts if each.findings and not each.started
        ):
            lines.append(f"Failed checks: {', '.join(f'{count} {code}' for code, count in failed.most_common())}.")
        if codes := _tally(
            (finding.code, each) for each in passed for finding in each.findings if each.outcome == "failed"
        ):
            lines.append(f"Failed in mid-run: {', '.join(f'{count} {code}' for code, count in codes.most_common())}.")
        return list(map(printable, lines + self._on_memory(passed)))

    def _on_memory(self, passed: list[Attempt]) -> list[str]:
        cards = [card for attempt in passed for card in attempt.cards]
        peak = max((card.peak_memory or 0 for card in cards), default=0)
        if not peak:
            return []
        lines = [f"Peak GPU memory of a worker: {rough_size(peak)}."]
        trials = [attempt for attempt in passed if attempt.worker.startswith("trial") and len(attempt.cards) == 1]
        is_measured = self.spec.gpus_per_worker == "auto" and not self.spec.gpu_memory
        if (
            not is_measured
            and len(trials) == len(passed) > 1
            and 2 * sum(bool(card.peak_memory) for card in cards) > len(cards)
        ):
            need = math.ceil(peak * _HEADROOM / _STEP) * _STEP
            fit = min(card.total_memory or 0 for card in cards) // (need + CONTEXT_ALLOWANCE)
            if fit * max(attempt.share for attempt in trials) >= 2:
                setting = f'gpus_per_worker="auto", gpu_memory="{exact_size(need)}"'
                lines.append(f"Up to {fit} trials would fit on a card with {setting}.")
        return lines


def _tally(pairs: Iterable[tuple[str, Attempt]]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, attempt in pairs:
        counts[name] += attempt.calls
    return counts


def _who_ran(attempts: list[Attempt]) -> str:
    counts = _tally((each.worker.partition(" ")[0], each) for each in attempts)
    if not counts.keys() <= {"task", "actor"}:
        counts = Counter(worker=len({each.worker for each in attempts}))
    return " and ".join(f"{count:,} {kind}{'s' * (count != 1)}" for kind, count in sorted(counts.items(), reverse=True))
