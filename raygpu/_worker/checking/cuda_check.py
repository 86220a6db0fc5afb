"""The check of a set of cards, in this process or in its children: wait for memory, probe, diagnose."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from raygpu._core.events import Device, Fault, fault_at
from raygpu._core.plan import CheckSettings
from raygpu._devices import nvml
from raygpu._devices.machine import Machine, names
from raygpu._devices.nvml import Card
from raygpu._devices.sizes import CONTEXT_ALLOWANCE, rough_size
from raygpu._worker.checking import probe
from raygpu._worker.checking.child import probe_in_children
from raygpu._worker.checking.probe import Build, Failure
from raygpu._worker.diagnosing import diagnosis
from raygpu.errors import Finding, listed

_POLL_S = 0.5


@dataclass
class CudaCheck:
    """`devices` are corrected as CUDA reveals which card each one really is."""

    machine: Machine
    devices: list[Device]
    settings: CheckSettings
    allows: Callable[[Card], bool] = lambda card: True
    build: Build = field(default_factory=Build)
    _waited_s: float = 0

    def await_memory(self, tell: Callable[[str], None]) -> list[Fault]:
        """Wait, holding no context, until NVML shows room. Returns the cards that it still shows as too full."""
        start = time.monotonic()
        wanted = self.settings.memory or 0
        told = False
        while True:
            short = [device for device in self.devices if _lacks(device.card, wanted or CONTEXT_ALLOWANCE // 2)]
            self._waited_s = time.monotonic() - start
            if not short or self._waited_s >= self.settings.memory_wait_s:
                break
            if any((device.card.total or 0) < wanted for device in short):
                break
            if not told:
                told, card = True, short[0].card
                tell(
                    f"waits up to {self.settings.memory_wait_s:g} s for memory on GPU {card.id}: "
                    f"{rough_size(card.free or 0)} is free; held by {listed(card.holders) or 'an unlisted process'}."
                )
            time.sleep(_POLL_S)
            self.devices = [replace(device, card=self._refreshed(device)) for device in self.devices]
        return [self._fault(diagnosis.low_memory(s.card, s.card.free, self.settings), [s]) for s in short if wanted]

    def in_children(
        self, entries: Sequence[str] = (), progress: Callable[[int, int], None] | None = None
    ) -> list[Fault]:
        """`entries` are the children's masks, if those are not Ray's ids. `progress` hears how many are done."""
        faults = []
        settings = replace(self._settings_left(), cap=None)
        entries = entries or [device.ray_id for device in self.devices]
        progress = progress or (lambda done, count: None)
        progress(0, len(entries))
        for done, (position, result) in enumerate(probe_in_children(entries, settings), 1):
            progress(done, len(entries))
            self.build, failure = result.build, result.failure
            if not self._identify(self.devices[position].ordinal, result.uuid):
                failure = Failure("identity", result.uuid or "")
            if failure:
                faults.append(self._explain(failure, [self.devices[position]]))
        return faults

    def in_process(self, guard: probe.Guard, *, sees_others: bool) -> list[Fault]:
        self.build = probe.build(self.settings.library)
        faults = []
        for failure in probe.probe(
            [device.ordinal for device in self.devices], self._settings_left(), guard, self._identify
        ):
            devices = [device for device in self.devices if failure.ordinal in (None, device.ordinal)]
            sure = failure.ordinal is not None or (len(devices) == 1 and not sees_others)
            faults.append(replace(self._explain(failure, devices), sure=sure))
        return faults

    def _refreshed(self, device: Device) -> Card:
        return nvml.refreshed(device.card)

    def _settings_left(self) -> CheckSettings:
        page_cache = max((each.card.page_cache for each in self.devices), default=0)
        wait_s = max(0, self.settings.memory_wait_s - self._waited_s)
        return replace(self.settings, memory_wait_s=wait_s, page_cache=page_cache)

    def _identify(self, ordinal: int, uuid: str | None) -> bool:
        """Take CUDA's word for which card a device is, and say whether that card may be used."""
        card = next((card for card in self.machine.cards if uuid and names(uuid, card)), None)
        for position, device in enumerate(self.devices):
            is_slice = device.ray_id.startswith("MIG-")  # CUDA may give the UUID of a slice's parent
            if card and device.ordinal == ordinal and not is_slice and card.uuid != device.card.uuid:
                self.devices[position] = replace(device, card=card)
                return self.allows(card)
        return True

    def _explain(self, failure: Failure, devices: Sequence[Device]) -> Fault:
        symptoms = diagnosis.Symptoms(failure, self.build, self.machine, self._refreshed(devices[0]), self.settings)
        finding = diagnosis.diagnose(symptoms)
        is_proof = finding.code == "device-fault" or diagnosis.kernel_has_failed(failure)
        return replace(self._fault(finding, devices), is_proof=is_proof)

    def _fault(self, finding: Finding, devices: Sequence[Device]) -> Fault:
        return fault_at(finding, self.machine.host, devices)


def _lacks(card: Card, size: int) -> bool:
    return card.free is not None and card.free < size
