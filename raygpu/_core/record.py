"""The report, folded from a session's events. No decision reads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from raygpu._core.events import AttemptId, Ended, Found, Judged, Measured, Said, SessionEvent, Warned
from raygpu.errors import Finding, Phase, RayGpuError
from raygpu.report import Attempt, CardUse, GpuReport, RunRecord
from raygpu.spec import GpuSpec


class Record:
    def __init__(self, spec: GpuSpec, versions: dict[str, str], start: float) -> None:
        self.run = RunRecord(start=start)
        self.report = GpuReport(spec=spec, versions=versions, runs=[self.run])
        self._attempts: dict[AttemptId, Attempt] = {}
        self._early: dict[AttemptId, list[SessionEvent]] = {}
        """A trial can fail in its constructor, before its check has been judged."""

    def add(self, event: SessionEvent) -> None:
        if isinstance(event, Judged):
            self.report.attempts.append(attempt := _attempt(event))
            early = self._early.pop(event.check.attempt, [])
            if event.started:
                self._attempts[event.check.attempt] = attempt
                for each in early:
                    self.add(each)
            if attempt.torch:
                self.report.versions.setdefault("torch", attempt.torch)
        elif isinstance(event, Measured | Found | Ended):
            if event.attempt in self._attempts:
                _amend(self._attempts[event.attempt], event)
            else:
                self._early.setdefault(event.attempt, []).append(event)
        elif isinstance(event, Warned):
            self._note(event.findings)
        elif isinstance(event, Said) and event.is_plan:
            self.run.plan = event.text

    def follow(self, earlier: GpuReport) -> None:
        """Put this run after those of a stored report."""
        self.report.runs[:0] = earlier.runs
        self.report.attempts[:0] = earlier.attempts

    def close(self, end: float, error: BaseException | None, *, interrupted: bool) -> None:
        self.run.end = end
        if (interrupted and not error) or isinstance(error, KeyboardInterrupt | SystemExit):
            self.run.status = "interrupted"
        else:
            self.run.status = "failed" if error else "finished"
        if isinstance(error, RayGpuError):
            self._note(error.findings)
        for attempt in self._attempts.values():
            if attempt.outcome == "running":
                attempt.end, attempt.outcome = end, "stopped"

    def _note(self, findings: Sequence[Finding]) -> None:
        phase: Phase = "run" if self._attempts else "plan"
        self.run.findings += [replace(each, phase=each.phase or phase) for each in findings]


def _amend(attempt: Attempt, event: Measured | Found | Ended) -> None:
    if isinstance(event, Measured):
        attempt.findings = [each for each in attempt.findings if each.code != "gpu-unused"] + list(event.findings)
        for card, use in zip(attempt.cards, event.cards, strict=True):
            card.used, card.peak_memory, card.utilization = use.used, use.peak, use.utilization
    elif isinstance(event, Found):
        attempt.findings.append(event.finding)
    else:
        attempt.end, attempt.outcome = attempt.end or event.time, event.outcome


def _attempt(event: Judged) -> Attempt:
    check = event.check
    cards = [each.card for each in check.devices]
    return Attempt(
        worker=event.worker,
        node=check.node,
        node_id=check.node_id,
        pid=check.pid,
        cards=[CardUse(device=c.id, uuid=c.uuid, model=c.name, total_memory=c.total) for c in cards],
        share=check.share,
        retries=event.retries,
        check_s=check.check_s,
        findings=[fault.finding for fault in check.faults],
        start=check.start,
        end=None if event.started else check.start + (check.check_s or 0),
        torch=check.torch,
        driver=check.driver,
        started=event.started,
        restarts=event.restarts,
    )
