"""The check of a set of cards, in this process or in its children: wait for memory, probe, diagnose."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from raygpu._check import diagnosis, probe
from raygpu._check.child import probe_in_children
from raygpu._check.order import Fault, Needs, Seat
from raygpu._check.probe import Build, Failure
from raygpu._devices import nvml
from raygpu._devices.machine import Machine, names
from raygpu._devices.nvml import Card
from raygpu._devices.sizes import CONTEXT_ALLOWANCE, rough_size
from raygpu.errors import Finding, listed

_POLL_S = 0.5


@dataclass
class Examination:
    """`seats` are corrected as CUDA reveals which card each one really is."""

    machine: Machine
    seats: list[Seat]
    needs: Needs
    allows: Callable[[Card], bool] = lambda card: True
    build: Build = field(default_factory=Build)
    _waited_s: float = 0

    def await_memory(self, tell: Callable[[str], None]) -> list[Fault]:
        """Wait, holding no context, until NVML shows room. Returns the cards that it still shows as too full."""
        start = time.monotonic()
        wanted = self.needs.memory or 0
        told = False
        while True:
            short = [seat for seat in self.seats if _lacks(seat.card, wanted or CONTEXT_ALLOWANCE // 2)]
            self._waited_s = time.monotonic() - start
            if not short or self._waited_s >= self.needs.memory_wait_s:
                break
            if any((seat.card.total or 0) < wanted for seat in short):
                break
            if not told:
                told, card = True, short[0].card
                tell(
                    f"waits up to {self.needs.memory_wait_s:g} s for memory on GPU {card.id}: "
                    f"{rough_size(card.free or 0)} is free; held by {listed(card.holders) or 'an unlisted process'}."
                )
            time.sleep(_POLL_S)
            self.seats = [replace(seat, card=self._refreshed(seat)) for seat in self.seats]
        return [self._fault(diagnosis.low_memory(s.card, s.card.free, self.needs), [s]) for s in short if wanted]

    def in_children(
        self, entries: Sequence[str] = (), progress: Callable[[int, int], None] | None = None
    ) -> list[Fault]:
        """`entries` are the children's masks, if those are not Ray's ids. `progress` hears how many are done."""
        faults = []
        needs = replace(self._needs_left(), cap=None)
        entries = entries or [seat.ray_id for seat in self.seats]
        progress = progress or (lambda done, count: None)
        progress(0, len(entries))
        for done, (position, result) in enumerate(probe_in_children(entries, needs), 1):
            progress(done, len(entries))
            self.build, failure = result.build, result.failure
            if not self._identify(self.seats[position].ordinal, result.uuid):
                failure = Failure("identity", result.uuid or "")
            if failure:
                faults.append(self._explain(failure, [self.seats[position]]))
        return faults

    def in_process(self, guard: Callable[[], AbstractContextManager[None]], *, sees_others: bool) -> list[Fault]:
        self.build = probe.build()
        faults = []
        for failure in probe.probe([seat.ordinal for seat in self.seats], self._needs_left(), guard, self._identify):
            seats = [seat for seat in self.seats if failure.ordinal in (None, seat.ordinal)]
            sure = failure.ordinal is not None or (len(seats) == 1 and not sees_others)
            faults.append(replace(self._explain(failure, seats), sure=sure))
        return faults

    def _refreshed(self, seat: Seat) -> Card:
        return nvml.refreshed(seat.card, self.needs.timeout_s)

    def _needs_left(self) -> Needs:
        return replace(self.needs, memory_wait_s=max(0, self.needs.memory_wait_s - self._waited_s))

    def _identify(self, ordinal: int, uuid: str | None) -> bool:
        """Take CUDA's word for which card a seat is, and say whether that card may be used."""
        card = next((card for card in self.machine.cards if uuid and names(uuid, card)), None)
        for position, seat in enumerate(self.seats):
            is_slice = seat.ray_id.startswith("MIG-")  # CUDA may give the UUID of a slice's parent
            if card and seat.ordinal == ordinal and not is_slice and card.uuid != seat.card.uuid:
                self.seats[position] = replace(seat, card=card)
                return self.allows(card)
        return True

    def _explain(self, failure: Failure, seats: Sequence[Seat]) -> Fault:
        evidence = diagnosis.Evidence(failure, self.build, self.machine, self._refreshed(seats[0]), self.needs)
        return self._fault(diagnosis.diagnose(evidence), seats)

    def _fault(self, finding: Finding, seats: Sequence[Seat]) -> Fault:
        return fault_at(finding, self.machine.host, seats)


def fault_at(finding: Finding, host: str, seats: Sequence[Seat]) -> Fault:
    """A finding, with the node and cards that it is about."""
    if len(seats) == 1:
        finding = replace(finding, device=seats[0].card.id, model=seats[0].card.name)
    elif seats:
        finding = replace(finding, device=",".join(str(seat.card.id) for seat in seats))
    return Fault(replace(finding, node=host), tuple(seat.ray_id for seat in seats))


def _lacks(card: Card, size: int) -> bool:
    return card.free is not None and card.free < size
