"""The probe in child processes, one for each card, so that a hang or crash costs only the child.

A child is forked where that is safe, which saves it seconds of importing torch, and started afresh otherwise.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from raygpu._core.plan import CheckSettings
from raygpu._devices import libcuda, uuid_mask
from raygpu._devices.environment import set_variables
from raygpu._devices.mask import HIP_MASK, MASK
from raygpu._worker.checking import probe
from raygpu._worker.checking.probe import Build, Failure

_POLL_S = 0.01
_IMPORT_ALLOWANCE_S = 600  # torch on a cold network file system
_EXIT_ALLOWANCE_S = 5
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as c; c.main()"
_SPOILT_BY_FORK = re.compile("forked subprocess|failed lazily at initialization")


@dataclass(frozen=True)
class Result:
    build: Build
    failure: Failure | None = None
    uuid: str | None = None
    is_final: bool = True
    """False for what the result is if the child's next CUDA call hangs."""


def probe_in_children(entries: Sequence[str], settings: CheckSettings) -> Iterator[tuple[int, Result]]:
    """Probe each mask entry side by side. Yields positions in `entries` and results, as they come."""
    fork = (
        sys.platform == "linux"
        and ("torch" in sys.modules or settings.library == "driver")
        and not probe.is_started()
        and not libcuda.initialised_uuids()
    )
    with contextlib.ExitStack() as stack:
        children = {position: _Child(stack, entry, settings, fork=fork) for position, entry in enumerate(entries)}
        while children:
            time.sleep(_POLL_S)
            for position, child in list(children.items()):
                if (result := child.result()) is None:
                    continue
                if child.process is None and result.failure and _SPOILT_BY_FORK.search(result.failure.text):
                    children[position] = _Child(stack, entries[position], settings, fork=False)
                else:
                    del children[position]
                    yield position, result


class _Child:
    """It answers into a file: when torch is loaded, before a kernel that has a limit of its own, and at the end."""

    def __init__(self, stack: contextlib.ExitStack, entry: str, settings: CheckSettings, *, fork: bool) -> None:
        self._needs = settings
        self._path = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), "answers")
        self._output = stack.enter_context(self._path.open("wb"))
        self._deadline = time.monotonic() + _IMPORT_ALLOWANCE_S
        self._status: int | None = None
        self.process: subprocess.Popen[bytes] | None = None
        mask = {HIP_MASK: entry} if HIP_MASK in os.environ else {MASK: uuid_mask.for_cuda(entry)}
        if fork:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about Ray's threads, none of which the child needs
                self._pid = os.fork()
            if not self._pid:
                set_variables(mask)
                _serve(settings, self._output.fileno())
        else:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START],
                env={**os.environ, **mask},
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
            )
            self._pid = self.process.pid
            assert self.process.stdin
            with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
                pipe.write(pickle.dumps(sys.path) + pickle.dumps(settings))
        stack.callback(self._end)

    def result(self) -> Result | None:
        """None while the child is at work."""
        status = self._poll()
        text = self._path.read_bytes()
        answers: list[Result] = [pickle.loads(bytes.fromhex(each.decode())) for each in text.split(b"\0")[1:-1:2]]
        if answers:
            allowed_s = 3 * self._needs.timeout_s + self._needs.memory_wait_s + _EXIT_ALLOWANCE_S
            self._deadline = min(self._deadline, time.monotonic() + allowed_s)
        if status is None and time.monotonic() < self._deadline:  # its context lasts until it has exited
            return None
        last = answers[-1] if answers else Result(Build(), Failure("hang"), is_final=False)
        # With no status it is stuck in the kernel, where even its watchdog cannot end it.
        if last.is_final or status is None or (status < 0 and -status == signal.SIGALRM):
            return last
        how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        last_line = text.rpartition(b"\0")[2].decode(errors="replace").strip().rpartition("\n")[2]
        return Result(last.build, Failure("crash", f"{how}. {last_line}".strip()))

    def _poll(self) -> int | None:
        if self.process:
            self._status = self.process.poll()
        elif self._status is None:
            try:
                pid, status = os.waitpid(self._pid, os.WNOHANG)
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the parent ignores SIGCHLD, so the system has reaped it
                self._status = 0
        return self._status

    def _end(self) -> None:
        if self._poll() is not None:
            return
        if self.process:
            self.process.kill()
        else:
            os.kill(self._pid, signal.SIGKILL)


@contextlib.contextmanager
def _alarm(timeout_s: float) -> Iterator[None]:
    """The signal's default action ends the child, with no need for the GIL that a hung call holds."""
    if not hasattr(signal, "setitimer"):  # on Windows the parent's deadline has to do
        yield
        return
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, timeout_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _serve(settings: CheckSettings, descriptor: int) -> None:
    uuids: list[str | None] = [None]

    def answer(result: Result) -> None:
        os.write(descriptor, b"\0%s\0" % pickle.dumps(result).hex().encode())

    def accept(ordinal: int, uuid: str | None) -> bool:
        uuids[0] = uuid
        return True

    def for_kernel() -> contextlib.AbstractContextManager[None]:
        answer(Result(build, Failure("kernel hang"), is_final=False))
        return _alarm(settings.kernel_timeout_s or 0)

    status = 2
    try:
        build = probe.build(settings.library)
        answer(Result(build, Failure("hang"), is_final=False))
        kernel_guard = for_kernel if settings.kernel_timeout_s else None
        failures = probe.probe([0], settings, lambda: _alarm(settings.timeout_s), accept, kernel_guard)
        answer(Result(build, next(iter(failures), None), uuids[0]))
        status = 0
    finally:
        os._exit(status)  # a fork must run none of its parent's clean-up, and tearing CUDA down can hang


def main() -> None:
    _serve(pickle.load(sys.stdin.buffer), sys.stdout.fileno())
