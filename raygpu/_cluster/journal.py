"""The driver's side of a run's record: log lines, warnings, and the report with its file."""

from __future__ import annotations

import platform
import sys
import threading
import time
import warnings
from typing import Any, Protocol

import ray

import raygpu
from raygpu._check.mailbox import Mailbox
from raygpu._cluster.log import say
from raygpu._cluster.report_file import ReportFile
from raygpu.errors import Finding, RayGpuError, RayGpuWarning
from raygpu.report import Attempt, GpuReport, RunRecord
from raygpu.spec import GpuSpec

_TOPIC = "journal"
_SAVE_EVERY_S = 30.0
_SAVE_SHARE = 0.01  # of the run's time at most, so that the cost stays linear however long the report grows


class Sink(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, findings: list[Finding], note: str = "") -> None: ...

    def record(self, key: str, attempt: Attempt) -> None: ...


class Relay:
    """A journal's stand-in for another process."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    def say(self, text: str) -> None:
        self._mailbox.post(_TOPIC, ("say", text))

    def warn(self, findings: list[Finding], note: str = "") -> None:
        self._mailbox.post(_TOPIC, ("warn", findings, note))

    def record(self, key: str, attempt: Attempt) -> None:
        self._mailbox.post(_TOPIC, ("record", key, attempt))


def stored_spec(filesystem: Any, folder: str) -> GpuSpec | None:
    """The spec that a restored run takes from a folder's report. Either way, a line says what applies."""
    file = ReportFile(filesystem, folder)
    try:
        report, reason = file.read(), f"there is no {file.path}"
    except Exception as error:  # file systems raise what they like
        report, reason = None, f"{file.path} cannot be read: {error}"
    if report is None:
        say(
            f"found no spec of the earlier run, as {reason}. Restoring with the default spec, which allows any card; "
            "pass resources= to restore() to pin the run."
        )
        return None
    say(f"restoring with the earlier run's {report.spec!r}.")
    return report.spec


class Journal:
    def __init__(self, spec: GpuSpec) -> None:
        versions = {"raygpu": raygpu.__version__, "ray": ray.__version__, "python": platform.python_version()}
        if "torch" in sys.modules:
            versions["torch"] = str(sys.modules["torch"].__version__)
        self.run = RunRecord(start=time.time())
        self.report = GpuReport(spec=spec, versions=versions, runs=[self.run])
        self._positions: dict[str, int] = {}
        self._file: ReportFile | None = None
        self._save_failed = False
        self._next_save = time.monotonic() + _SAVE_EVERY_S
        self._lock = threading.Lock()

    def say(self, text: str) -> None:
        say(text)

    def warn(self, findings: list[Finding], note: str = "") -> None:
        self.run.findings += findings
        # No line of the user's is at hand, and one of raygpu's would only distract.
        warnings.warn_explicit(RayGpuWarning(findings, note), RayGpuWarning, "raygpu", 0, "raygpu")

    def record(self, key: str, attempt: Attempt) -> None:
        """Add an attempt, or replace the one with this key."""
        attempts = self.report.attempts
        position = self._positions.setdefault(key, len(attempts))
        attempts[position : position + 1] = [attempt]
        if attempt.torch:
            self.report.versions.setdefault("torch", attempt.torch)
        if time.monotonic() > self._next_save:
            self.save()

    def receive(self, mailbox: Mailbox) -> None:
        """Take in what a `Relay` has sent."""
        # Warnings go last, as the user's filter may turn one into an exception.
        for _, (method, *arguments) in sorted(mailbox.drain(_TOPIC), key=lambda each: each[1][0] == "warn"):
            getattr(self, method)(*arguments)

    def keep_in(self, filesystem: Any, folder: str) -> None:
        """Store the report in this folder of a pyarrow file system, after the one that is there.

        It is written at once, so that a run that is killed early is still restored with its spec.
        """
        if self._file:
            return
        file = ReportFile(filesystem, folder)
        try:
            self._continue(file)
        except Exception as error:  # file systems raise what they like, and a report never fails a run
            say(f"no report will be written, as {file.path} cannot be read: {error}")
        else:
            self._file = file
            self.save()

    def _continue(self, file: ReportFile) -> None:
        try:
            earlier = file.read()
        except ValueError as error:
            say(f"the earlier report is kept as {file.set_aside()}, as {error}.")
            return
        if earlier:
            self.report.runs[:0] = earlier.runs
            self.report.attempts[:0] = earlier.attempts
            self._positions = {key: position + len(earlier.attempts) for key, position in self._positions.items()}

    def save(self) -> None:
        if self._file is None:
            return
        began = time.monotonic()
        with self._lock:
            try:
                self._file.write(self.report)
            except Exception as error:  # as above
                if not self._save_failed:
                    say(f"the report could not be written to {self._file.path}: {error}")
                self._save_failed = True
            else:
                self._save_failed = False
        self._next_save = time.monotonic() + max(_SAVE_EVERY_S, (time.monotonic() - began) / _SAVE_SHARE)

    def close(self, error: BaseException | None, *, interrupted: bool = False) -> None:
        self.run.end = time.time()
        if (interrupted and not error) or isinstance(error, KeyboardInterrupt | SystemExit):
            self.run.status = "interrupted"
        else:
            self.run.status = "failed" if error else "finished"
        if isinstance(error, RayGpuError):
            self.run.findings += error.findings
        for position in self._positions.values():
            attempt = self.report.attempts[position]
            attempt.end = attempt.end or self.run.end
        self.save()
        if not isinstance(error, RayGpuError):
            for line in self.report.summary():
                say(line)
