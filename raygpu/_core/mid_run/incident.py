"""One thing that went wrong in mid-run, and whose fault it was once the cards have been tried. It is pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from raygpu._core.capacity import CardKey
from raygpu._core.events import Failed, Fault, Signs
from raygpu._core.mid_run import stalls
from raygpu._core.mid_run.running import Worker
from raygpu._core.plan import Launch
from raygpu._core.ports import Retest
from raygpu._devices.health import SLOWDOWN
from raygpu._devices.nvml import REPORT_CARD
from raygpu.errors import Finding, Phase, listed

# Other faults, such as a full card or a driver that has been updated since, keep a new process off a card that works.
_OF_THE_CARD = ("device-fault", "check-timeout", "cuda-error", "no-device")
_WATCHDOG_S = 300.0  # half of NCCL's default timeout

TIMEOUT_FIX = (
    "see that every rank reaches the same collectives, with the same number of batches. If one rank is only slow, "
    "raise TorchConfig's timeout_s."
)


@dataclass(eq=False)
class Incident:
    launch: Launch
    workers: Sequence[Worker]
    only_signs: bool = False
    """Nothing has failed, so the work goes on while its cards are tried."""
    failures: dict[Worker, Failed] = field(default_factory=dict)
    dead: list[Worker] = field(default_factory=list)
    stacks: dict[Worker, stalls.Stack] = field(default_factory=dict)
    """Those of the workers that stalled."""
    retest: Retest | None = None
    is_awaited: bool = False
    """Ray has given up on the work, so its processes have nothing more to say."""
    has_ended_workers: bool = False
    has_later_signs: bool = False

    @property
    def phase(self) -> Phase:
        return "end" if self.failures and all(each.phase == "end" for each in self.failures.values()) else "run"

    @property
    def taints_results(self) -> bool:
        """Whether the work came to its end on a card that computes wrongly."""
        return any(each.computed_wrongly for each in self.failures.values())

    def bad_cards(self, faults: Sequence[tuple[str, Fault]]) -> dict[CardKey, Finding]:
        """The cards that the kernel has condemned."""
        bad: dict[CardKey, Finding] = {}
        for node_id, fault in faults:
            if fault.finding.code in _OF_THE_CARD:
                how = "a CUDA call hangs." if fault.finding.code == "check-timeout" else fault.finding.found
                found = f"it passed its check at the start, and now fails in a fresh process: {how}"
                finding = replace(fault.finding, code="device-fault", found=found, fix=REPORT_CARD, phase=self.phase)
                bad |= {(node_id, ray_id): finding for ray_id in fault.ray_ids}
        return bad

    def faults_despite_retest(self) -> Iterator[tuple[Worker, Finding]]:
        """Where the card passes, and yet the code cannot have been the cause."""
        for worker, failed in self.failures.items():
            signs = [text for each in worker.signs for text in each.texts if text != SLOWDOWN]
            if failed.computed_wrongly:
                found = f"at the end of the work it computed wrongly ({failed.text}), though not in a fresh process."
            elif failed.names_hardware and signs:
                found = f'torch says "{failed.text}", and NVML shows {listed(signs, 3)}. A fresh process then worked.'
            else:
                continue
            yield worker, worker.about(Finding("device-fault", found, REPORT_CARD), failed.phase)

    def explanations(self) -> Iterator[tuple[Worker, Finding]]:
        """For errors that are the code's own. A rank that timed out may only have waited for one that failed."""
        has_other_cause = self.dead or any(w.outcome == "failed" and w not in self.failures for w in self.workers)
        found = {w: w.about(each.finding, each.phase) for w, each in self.failures.items() if each.finding}
        is_the_cause = not has_other_cause and all(each.code == "nccl-timeout" for each in found.values())
        yield from ((worker, each) for worker, each in found.items() if is_the_cause or each.code != "nccl-timeout")
        for worker in self.dead if len(self.workers) > 1 else ():
            if worker.sample and worker.sample.is_working and worker.sample.quiet_s >= _WATCHDOG_S:
                text = (
                    f"it died after {worker.sample.quiet_s:.0f} s with no progress, on a card that works. "
                    "That is how NCCL's watchdog ends a rank whose collective has timed out."
                )
                yield worker, worker.about(Finding("nccl-timeout", text, TIMEOUT_FIX, stack=worker.sample.stack))


def warning_of(worker: Worker, signs: Signs) -> Finding:
    found = f"NVML shows {listed(signs.texts, 3)}. No kernel has failed, so the work goes on."
    fix = "tell the administrator (`nvidia-smi -q`, Xid in `dmesg`); exclude_device_ids keeps later runs off the card."
    return worker.about(Finding("device-warning", found, fix), "run", [signs.device])
