"""The workers that have started: which cards they hold, whether they use them, and the warnings that they draw."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from raygpu._core.capacity import CardKey
from raygpu._core.events import (
    AttemptId,
    Check,
    Device,
    Emit,
    Ended,
    Figures,
    Found,
    Measured,
    Readings,
    Said,
    Sample,
    Usage,
    Use,
    VariableSet,
    Warned,
    fault_at,
)
from raygpu._core.mid_run.idling import Stretch
from raygpu._core.plan import Launch
from raygpu._devices.mask import MASK_VARIABLES
from raygpu._devices.nvml import Card
from raygpu.errors import Finding, Outcome, Phase, listed


@dataclass(eq=False)
class Worker:
    """One attempt, from its passed check on."""

    check: Check
    name: str
    launch: Launch
    passed_at: float
    heard_at: float
    sample: Sample | None = None
    figures: tuple[Figures, ...] = ()
    outcome: Outcome = "running"
    has_told_end: bool = False
    codes: set[str] = field(default_factory=set)
    """Those of the findings that it has drawn."""

    @property
    def cards(self) -> set[CardKey]:
        return {(self.check.node_id, each.ray_id) for each in self.check.devices}

    def about(self, finding: Finding, phase: Phase = "run", devices: Sequence[Device] = ()) -> Finding:
        """The finding, with this worker and its cards as the place."""
        placed = fault_at(finding, self.check.node, devices or self.check.devices).finding
        return replace(placed, worker=self.name, phase=phase)


class Running:
    def __init__(self, if_unused: str, emit: Emit, now: Callable[[], float], answers: Callable[[str], bool]) -> None:
        """`answers` says whether a node is alive."""
        self._if_unused, self._emit, self._now, self._answers = if_unused, emit, now, answers
        self._workers: dict[str, dict[str, Worker]] = {}
        """By key and role. One that has ended stays until its launch goes, as its card may yet have to be tried."""
        self._homes: dict[str, tuple[str, str]] = {}
        self._warned: set[str] = set()
        self._stretches: dict[CardKey, Stretch] = {}

    def add(self, worker: Worker) -> None:
        roles = self._workers.setdefault(worker.check.key, {})
        if (earlier := roles.get(worker.check.role)) and earlier.outcome == "running":
            self.end(earlier, "stopped" if earlier.check.pid == worker.check.pid else "failed")  # Ray has restarted it
        roles[worker.check.role] = worker

    def find(self, attempt: AttemptId) -> Worker | None:
        worker = self._workers.get(attempt[0], {}).get(attempt[1])
        return worker if worker and worker.check.attempt == attempt else None

    def of(self, launch: Launch) -> list[Worker]:
        return list(self._workers.get(launch.plan.key, {}).values())

    def all(self) -> list[Worker]:
        """Those that have not ended."""
        return [each for roles in self._workers.values() for each in roles.values() if each.outcome == "running"]

    def end(self, worker: Worker, outcome: Outcome) -> None:
        """The first outcome stays, except that a worker can be found to have failed afterwards."""
        if worker.outcome == "running" or outcome == "failed":
            worker.outcome = "finished" if outcome == "stopped" and worker.launch.work.is_done else outcome
            self._emit(Ended(worker.check.attempt, self._now(), worker.outcome))

    def remove(self, launch: Launch) -> None:
        for worker in self._workers.pop(launch.plan.key, {}).values():
            self.end(worker, "stopped")

    def shares(self) -> Iterator[tuple[str, str | None, float]]:
        """The node id, UUID and share of each card that a worker holds."""
        for check in (each.check for each in self.all()):
            yield from ((check.node_id, each.card.uuid, check.share) for each in check.devices)

    def note(self, worker: Worker, finding: Finding) -> bool:
        """Put a finding on a worker's record. False if it has one of that code already."""
        if is_new := finding.code not in worker.codes:
            worker.codes.add(finding.code)
            self._emit(Found(worker.check.attempt, finding))
        return is_new

    def used(self, worker: Worker, usage: Usage) -> tuple[Finding, ...]:
        """Returns the `gpu-unused` findings, if the spec makes those an error."""
        uses = tuple(replace(u, used="unknown") if u.used == "no" and not usage.conclusive else u for u in usage.cards)
        findings = tuple(_unused(worker, uses, "run" if usage.outcome == "running" else "end"))
        self._emit(Measured(usage.attempt, uses, findings))
        if usage.outcome != "running":
            worker.has_told_end = True
            self.end(worker, usage.outcome)
        if usage.strays:
            self.note(worker, stray := _stray(worker, usage.strays))
            self.once(stray.code, Warned((stray,)))
        if findings and self._if_unused == "warn":
            self.once("gpu-unused", Warned(findings))
        return findings if self._if_unused == "error" else ()

    def saw_readings(self, worker: Worker, event: Readings, *, may_pack: bool) -> None:
        """`may_pack`: the run is a sweep whose trials could run side by side."""
        worker.figures, check = event.cards, worker.check
        self._emit(event)
        if self._if_unused == "ignore" or not self._warned.isdisjoint(("gpu-unused", "gpu-idle")):
            return
        can_pack = may_pack and worker.launch.plan.gpus == 1 and not check.role
        for position, device in enumerate(check.devices):
            for reading in event.readings:
                stretch = self._stretches.setdefault(key := (check.node_id, device.ray_id), Stretch(reading.time))
                stretch.add(reading, position)
                if not stretch.is_over:
                    continue
                del self._stretches[key]
                if advice := stretch.advice(
                    device.card, is_learner=check.role.startswith("learner"), can_pack=can_pack
                ):
                    self.note(worker, finding := worker.about(advice, devices=[device]))
                    self.once(finding.code, Warned((finding,)))

    def figures(self, launches: Iterable[Launch]) -> list[Figures]:
        """Of their workers' cards, as last told."""
        workers = [each for launch in launches for each in self.of(launch) if each.outcome == "running"]
        return [each for w in workers for each in w.figures or (Figures(d.card.id) for d in w.check.devices)]

    def variable_set(self, event: VariableSet, worker: str) -> None:
        name, setting = event.name, f"{event.name}={reprlib.repr(event.value)}"
        if name in MASK_VARIABLES:
            change = f"unsets {name}" if event.value is None else f"sets {setting}"
            self.once(name, Said(f"{worker} {change}. That is ignored: a worker keeps the cards that Ray gave it."))
            return
        found = f"{setting} was set after raygpu's check had started CUDA, so it has no effect in this process."
        fix = (
            "export it before Ray starts, or put it in the runtime_env's env_vars; "
            'or set check="subprocess", which leaves the start of CUDA to your code.'
        )
        self.once(name, Warned((Finding("late-setting", found, fix, worker=worker),)))

    def saw_cards(self, node_id: str, host: str, cards: Iterable[Card]) -> None:
        """Warn when two nodes advertise one card, as pods with no GPU limit do."""
        for card in cards:
            first_id, first_host = self._homes.setdefault(card.uuid, (node_id, host)) if card.uuid else (node_id, "")
            if first_id == node_id or card.is_divided or "shared-device" in self._warned:
                continue
            if not (self._answers(first_id) and self._answers(node_id)):  # a new node has replaced an old one
                self._homes = {uuid: (node_id, host) if at[0] == first_id else at for uuid, at in self._homes.items()}
            else:
                found = f"nodes {first_host} ({first_id[:8]}) and {host} ({node_id[:8]}) both advertise {card.uuid}."
                fix = "give each node its own cards, with a GPU limit for each pod or a mask for each `ray start`."
                self.once("shared-device", Warned((Finding("shared-device", found, fix, host, card.id),)))

    def once(self, topic: str, event: Said | Warned) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._emit(event)


def _unused(worker: Worker, uses: Sequence[Use], phase: Phase) -> Iterator[Finding]:
    if any(each.used == "yes" for each in uses):
        found, fix = "the worker holds several cards, and put nothing on this one.", "lower gpus_per_worker."
    else:
        found = "the worker holds the card, and has put nothing on it."
        fix = "move the model and its data there, with .to(raygpu.get_device()), or set gpus_per_worker=0."
    for device, use in zip(worker.check.devices, uses, strict=True):
        if use.used == "no":
            yield worker.about(Finding("gpu-unused", found, fix), phase, [device])


def _stray(worker: Worker, ordinals: Sequence[int]) -> Finding:
    theirs, own = listed([f"cuda:{n}" for n in ordinals]), listed([f"cuda:{d.ordinal}" for d in worker.check.devices])
    found = f"it has put tensors on {theirs}, which is another worker's card. Its own is {own}."
    fix = "use raygpu.get_device() in place of a fixed number, also as torch.load's map_location."
    return worker.about(Finding("wrong-device", found, fix))
