"""The report, folded from a session's events. No decision reads it."""

from __future__ import annotations

from raygpu._core.events import Ended, Judged, Measured, Said, SessionEvent, Warned
from raygpu.errors import RayGpuError
from raygpu.report import Attempt, CardUse, GpuReport, RunRecord
from raygpu.spec import GpuSpec


class Record:
    def __init__(self, spec: GpuSpec, versions: dict[str, str], start: float) -> None:
        self.run = RunRecord(start=start)
        self.report = GpuReport(spec=spec, versions=versions, runs=[self.run])
        self._open: dict[tuple[str, str], Attempt] = {}

    def add(self, event: SessionEvent) -> None:
        if isinstance(event, Judged):
            self.report.attempts.append(attempt := _attempt(event))
            if event.started:
                self._open[event.check.key, event.check.role] = attempt
            if attempt.torch:
                self.report.versions.setdefault("torch", attempt.torch)
        elif isinstance(event, Measured) and (event.key, event.role) in self._open:
            attempt = self._open[event.key, event.role]
            attempt.findings = list(event.findings)
            for card, use in zip(attempt.cards, event.cards, strict=True):
                card.used, card.peak_memory = use.used, use.peak
        elif isinstance(event, Ended) and (event.key, event.role) in self._open:
            self._open.pop((event.key, event.role)).end = event.time
        elif isinstance(event, Warned):
            self.run.findings += event.findings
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
            self.run.findings += error.findings
        while self._open:
            self._open.popitem()[1].end = end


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
    )
