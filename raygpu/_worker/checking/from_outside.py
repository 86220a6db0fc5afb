"""What another process on a worker's node does for it: try its cards, read its stack, or end it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from raygpu._core.events import Check, Fault, fault_at
from raygpu._core.plan import CheckSettings
from raygpu._core.tasks.messages import Process
from raygpu._devices import nvml
from raygpu._devices.sizes import CONTEXT_ALLOWANCE
from raygpu._worker.checking import driver_api, numbering, probe
from raygpu._worker.checking.cuda_check import CudaCheck
from raygpu._worker.diagnosing import diagnosis
from raygpu._worker.watching import stack

TRIES = 3
_BY_CHANCE = ("no-device", "cuda-error")  # on some machines a start of CUDA fails now and then
_EXIT_S = _NVML_S = 5.0
_ROOM = 2 * CONTEXT_ALLOWANCE
_CLOCK_SLACK_S = 5.0  # a process's start is known only roughly


def try_cards(workers: Sequence[Check], settings: CheckSettings, spare_full_cards: bool) -> list[Fault]:
    """One more context could make a job on a full card run out of memory. A card that is spared gets `low-memory`."""
    machine = numbering.this_node_despite_a_hang(_NVML_S)
    by_id = {device.ray_id: device for each in workers for device in each.devices}
    devices = [
        replace(each, ordinal=n, card=nvml.refreshed(each.card, _NVML_S)) for n, each in enumerate(by_id.values())
    ]
    full = [each for each in devices if spare_full_cards and each.card.free is not None and each.card.free < _ROOM]
    faults = [fault_at(diagnosis.low_memory(each.card, None, settings), machine.host, [each]) for each in full]
    devices = [each for each in devices if each not in full]
    if not driver_api.is_available():  # as with ROCm
        settings = replace(settings, library="torch")
    probe.build(settings.library)  # with torch loaded, each child is a fork, and starts at once
    for left in reversed(range(TRIES)):
        entries = [each.card.uuid if each.card.uuid and not each.card.mig else each.ray_id for each in devices]
        found = CudaCheck(machine, devices, settings).in_children(entries) if devices else []
        faults += [each for each in found if not (left and each.finding.code in _BY_CHANCE)]
        again = {ray_id for each in found if each.finding.code in _BY_CHANCE for ray_id in each.ray_ids}
        devices = [each for each in devices if each.ray_id in again]
    return faults


def stacks(workers: Sequence[Check]) -> dict[int, tuple[str, ...]]:
    return {each.pid: stack.dumped(each.pid) for each in _processes(workers)}


def end(workers: Sequence[Check]) -> None:
    processes = list(_processes(workers))
    for each in processes:
        with contextlib.suppress(psutil.Error):
            each.kill()
    psutil.wait_procs(processes, _EXIT_S)


def ended(processes: Sequence[Process]) -> list[Process]:
    return [each for each in processes if not any(_processes([each]))]


def _processes(workers: Sequence[Check | Process]) -> Iterator[psutil.Process]:
    """Those that are still there. A process that began after the check only has the same pid."""
    for each in workers:
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(each.pid)).create_time() <= each.start + _CLOCK_SLACK_S:
                yield process
