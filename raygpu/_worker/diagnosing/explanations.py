"""The errors of running code that people search for: what each means here, and whether the card may be to blame.

To explain another, add a row to `_TABLE`.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ray.exceptions import RayActorError, RayError

from raygpu._core.events import Check, Failed, Shortfall
from raygpu._core.mid_run.incident import TIMEOUT_FIX
from raygpu._core.plan import Plan
from raygpu._devices import nvml
from raygpu._devices.sizes import rough_size
from raygpu._worker.checking import probe
from raygpu.errors import Finding, Phase, RayGpuError, listed, printable

LAUNCHER_ERROR = "Lightning's launcher cannot start processes from inside a Ray worker."

_MOST_ERRORS, _MOST_TEXT = 100, 100_000
_SIZE = r"((\d+\.?\d*) (bytes|[KMG]iB))"
_ASKED = f"Tried to allocate {_SIZE}"
_WRAPPED = ("__cause__", "__context__", "original_exception", "inner_exception", "exceptions", "args")


@dataclass(frozen=True)
class _Case:
    text: str
    plan: Plan
    check: Check
    shortfall: Shortfall | None

    @property
    def own_cards(self) -> str:
        return listed([f"GPU {each.card.id} is cuda:{each.ordinal}" for each in self.check.devices])


def _bytes(size: re.Match[str]) -> int:
    return int(float(size[2]) * 1024 ** "bKMG".index(size[3][0]))


def _shortfall(text: str, check: Check) -> Shortfall:
    needed, ordinal = re.search(_ASKED, text), re.search(r"GPU (\d+)", text)
    device = next((each for each in check.devices if ordinal and each.ordinal == int(ordinal[1])), check.devices[0])
    held = probe.allocator(device.ordinal, "reserved_bytes").get("current", 0) if probe.is_started() else 0
    asked = _bytes(needed) if needed else 0
    device = replace(device, card=nvml.refreshed(device.card))
    return Shortfall(device, time.time(), held, asked, was_capped=_cap(text) is not None)


def _cap(text: str) -> int | None:
    """Once a cap has been lifted, an older torch still says that the whole card is allowed."""
    allowed, total = re.search(f"{_SIZE} allowed", text), re.search(f"total capac\\w+ of {_SIZE}", text)
    return _bytes(allowed) if allowed and not (total and total[1] == allowed[1]) else None


def _out_of_memory(case: _Case) -> Finding:
    assert case.shortfall
    needed, free = (re.search(each, case.text) for each in (_ASKED, r"([\d.]+ \w+) (is )?free"))
    card, own, cap = case.shortfall.device.card, case.shortfall.held, _cap(case.text)
    others = [each for each in card.holders if each.pid != case.check.pid]
    left = free[1] if free else "an unknown amount" if card.free is None else rough_size(card.free)
    found = f"{needed[1] if needed else 'more'} was needed, and {left} was free. "
    found += f"This worker's torch holds {rough_size(own)}"
    # In a container NVML may show the host's pids, and then this worker is among those listed.
    is_apart = len(others) < len(card.holders)
    found += f"; {'the rest' if is_apart else 'the card'} is held by {listed(others)}." if others else "."
    fix = "use a smaller batch or model, mixed precision, or a larger card."
    if cap and (case.plan.is_packed or case.plan.settings.cap):
        setting = "raise gpu_memory" if case.plan.settings.memory else "set gpu_memory, or gpus_per_worker=1"
        return Finding("out-of-memory", f"{found} It is capped at {rough_size(cap)}.", f"{setting}; or {fix}")
    if len(card.holders) > 1:
        fix = f'give it a card to itself (gpus_per_worker=1, device_ids="idle"), or set gpu_memory; or {fix}'
    return Finding("out-of-memory", found, fix)


def _hidden(case: _Case) -> Finding:
    setting = "gpus_per_env_runner" if case.plan.is_runner else "gpus_per_worker"
    return Finding(
        "hidden-gpu",
        "the CPU was chosen for this process, so raygpu hid the cards from it, and the code asked for CUDA.",
        f'load weights with torch.load(..., map_location="cpu") and use no CUDA, or give it a share ({setting}=0.1).',
    )


def _no_such_device(case: _Case) -> Finding:
    found = f"it named a CUDA device that it does not have. CUDA numbers a worker's cards anew: here {case.own_cards}."
    fix = 'use "cuda" or raygpu.get_device(), also as torch.load\'s map_location. Choose cards with device_ids.'
    return Finding("wrong-device", found, fix)


def _duplicate(case: _Case) -> Finding:
    found = f"NCCL found two ranks on one card. For this rank, {case.own_cards}."
    return Finding("wrong-device", found, "use raygpu.get_device(), and take out any set_device(0) or fixed cuda:0.")


def _mixed(case: _Case) -> Finding:
    found = f"one operation got tensors from two devices. In this worker, {case.own_cards}."
    return Finding("mixed-devices", found, "move the model, each batch and each new tensor to raygpu.get_device().")


def _kernel(case: _Case) -> Finding:
    cause = "An index or a class label is probably out of range" if "assert" in case.text else "A kernel has a bug"
    fix = "run once with CUDA_LAUNCH_BLOCKING=1 exported, or on the CPU: the traceback may show a later line."
    return Finding("kernel-error", f"no fault of the card was found. {cause}.", fix)


def _forked(case: _Case) -> Finding:
    fix = 'keep CUDA out of DataLoader workers and other forks, or start them with the "spawn" method.'
    if case.plan.mode == "worker":
        fix += ' If only the child uses CUDA, set check="subprocess": raygpu\'s own check has started it here.'
    return Finding("forked-cuda", "a forked child of the worker used CUDA, which its parent had started.", fix)


def _launcher(case: _Case) -> Finding:
    found = (
        "Lightning's launcher starts the running program again for each further card. Here that is Ray's, and hangs."
    )
    fix = (
        "set devices=1 in Lightning's Trainer. For several cards, use GpuTrainer with ray.train.lightning's "
        "RayDDPStrategy and RayLightningEnvironment."
    )
    return Finding("own-launcher", found, fix)


class _Row(NamedTuple):
    pattern: str
    explain: Callable[[_Case], Finding] | None = None
    suspects_card: bool = False
    holds_gpu: bool = True


_NO_CUDA = "deserialize object on (a )?CUDA device|No (CUDA|HIP) GPUs are available|no CUDA-capable device"
_HARDWARE = _Row("uncorrectable (ECC|NVLink)|GPU is lost", suspects_card=True)

# The first row that fits any error of a chain wins. Fragments only: the full texts differ between versions.
_TABLE = [
    _HARDWARE,
    _Row("device-side assert|illegal memory access|misaligned address|illegal instruction", _kernel, True),
    _Row("(CUDA|HIP)( error:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED", _out_of_memory),
    _Row(_NO_CUDA, _hidden, holds_gpu=False),
    _Row(r"invalid device ordinal|Invalid device id|deserialize object on CUDA device \d", _no_such_device),
    _Row("Duplicate GPU detected|Multiple Ranks are using the same GPU", _duplicate),
    _Row("Expected all tensors to be on the same device|indices should be either on cpu", _mixed),
    _Row(r"Input type \(torch\.(cuda\.)?\w+\) and weight type \(torch\.(?(1)|cuda\.)\w+\)", _mixed),
    _Row("re-initialize CUDA in forked subprocess|CUDA error: initialization error", _forked),
    _Row(LAUNCHER_ERROR, _launcher),
    _Row(
        r"collective operation timeout|(NCCL|DistBackendError).{0,300}(?i:timed? ?out)",
        lambda case: Finding("nccl-timeout", "no fault of a card was found, so a rank was late.", TIMEOUT_FIX),
        suspects_card=True,
    ),
    _Row(r"CUDA|cuda[A-Z]|CUBLAS|(?i:cudnn|nccl)|HIP error|^(Accelerator|DistBackend)Error", suspects_card=True),
]


def explain(error: BaseException, plan: Plan, check: Check, phase: Phase = "run") -> Failed | None:
    """None for an error that has nothing to do with GPUs."""
    errors = list(_chain(error))
    if any(isinstance(each, RayActorError) for each in errors) and not plan.role:
        return Failed(check.attempt, phase, "an actor died", suspects_card=True)  # it may be one of a trial's learners
    # An error from another of Ray's processes is explained there, if it is about this run's cards.
    own = [each for each in errors if not isinstance(each, RayError | RayGpuError)]
    texts = [f"{type(each).__name__}: {str(each)[:_MOST_TEXT]}" for each in own]
    if not (check.devices or plan.hides_gpus):  # its GPU use is as in plain Ray
        return None
    for row in (each for each in _TABLE if each.holds_gpu == bool(check.devices)):
        for text in texts:
            if match := re.search(row.pattern, text):
                line = text[text.rfind("\n", 0, match.start()) + 1 :].partition("\n")[0]
                lack = _shortfall(text, check) if row.explain is _out_of_memory else None
                finding = row.explain(_Case(text, plan, check, lack)) if row.explain else None
                line = printable(line[:200])
                return Failed(check.attempt, phase, line, finding, row.suspects_card, row is _HARDWARE, shortfall=lack)
    return None


def _chain(error: BaseException) -> Iterator[BaseException]:
    """An error, and those inside it: its causes, the members of a group, and what libraries have wrapped."""
    found = [error]
    for each in found:
        yield each
        for value in () if isinstance(each, RayError) else (getattr(each, name, None) for name in _WRAPPED):
            for inner in value if isinstance(value, tuple | list) else [value]:
                if (
                    isinstance(inner, BaseException)
                    and len(found) < _MOST_ERRORS
                    and all(inner is not f for f in found)
                ):
                    found.append(inner)
