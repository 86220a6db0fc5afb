"""The workers that have started: which cards they hold, whether they use them, and the warnings that they draw."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from raygpu._core.events import Emit, Ended, Judged, Measured, Said, Usage, Use, VariableSet, Warned
from raygpu._devices.mask import MASK_VARIABLES
from raygpu._devices.nvml import Card
from raygpu.errors import Finding


class Running:
    def __init__(self, if_unused: str, emit: Emit, now: Callable[[], float]) -> None:
        self._if_unused, self._emit, self._now = if_unused, emit, now
        self._workers: dict[str, dict[str, Judged]] = {}
        self._homes: dict[str, tuple[str, str]] = {}
        self._warned: set[str] = set()

    def add(self, judged: Judged) -> None:
        check = judged.check
        self.end(check.key, check.role)
        if judged.started:
            self._workers.setdefault(check.key, {})[check.role] = judged
        self._emit(judged)
        self.saw_cards(check.node_id, check.node, [each.card for each in check.devices])

    def end(self, key: str, role: str | None = None) -> None:
        """All the workers under a key, or just one of them."""
        workers = self._workers.get(key, {})
        for each in [each for each in workers if role in (None, each)]:
            del workers[each]
            self._emit(Ended(key, each, self._now()))
        if not workers:
            self._workers.pop(key, None)

    def shares(self) -> Iterator[tuple[str, str | None, float]]:
        """The node id, UUID and share of each card that a worker holds."""
        for check in (each.check for workers in self._workers.values() for each in workers.values()):
            yield from ((check.node_id, each.card.uuid, check.share) for each in check.devices)

    def used(self, usage: Usage) -> tuple[Finding, ...]:
        """Returns the `gpu-unused` findings, if the spec makes those an error."""
        if (judged := self._workers.get(usage.key, {}).get(usage.role)) is None:
            return ()
        uses = tuple(replace(u, used="unknown") if u.used == "no" and not usage.conclusive else u for u in usage.cards)
        findings = tuple(_unused(judged, uses))
        self._emit(Measured(usage.key, usage.role, uses, findings))
        if usage.final:
            self.end(usage.key, usage.role)
        if findings and self._if_unused == "warn":
            self.once("gpu-unused", Warned(findings))
        return findings if self._if_unused == "error" else ()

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
            if first_id != node_id and not card.is_divided:
                found = f"nodes {first_host} ({first_id[:8]}) and {host} ({node_id[:8]}) both advertise {card.uuid}."
                fix = "give each node its own cards, with a GPU limit for each pod or a mask for each `ray start`."
                self.once("shared-device", Warned((Finding("shared-device", found, fix, host, card.id),)))

    def once(self, topic: str, event: Said | Warned) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._emit(event)


def _unused(judged: Judged, uses: Sequence[Use]) -> Iterator[Finding]:
    if any(each.used == "yes" for each in uses):
        found, fix = "the worker holds several cards, and put nothing on this one.", "lower gpus_per_worker."
    else:
        found = "the worker holds the card, and has put nothing on it."
        fix = "move the model and its data there, with .to(raygpu.get_device()), or set gpus_per_worker=0."
    for device, use in zip(judged.check.devices, uses, strict=True):
        if use.used == "no":
            yield Finding("gpu-unused", found, fix, judged.check.node, device.card.id, judged.worker, device.card.name)
