"""From workers' messages to the report's attempts, and the warnings that only the whole picture shows."""

from __future__ import annotations

import reprlib
import time
from collections.abc import Iterable

from raygpu._check.order import Outcome, Usage, VariableSet
from raygpu._check.variables import KEPT
from raygpu._cluster.journal import Sink
from raygpu._devices.nvml import Card
from raygpu.errors import Finding, error_for
from raygpu.report import Attempt, CardUse
from raygpu.spec import GpuSpec


class Evidence:
    def __init__(self, spec: GpuSpec, sink: Sink) -> None:
        self._spec, self._sink = spec, sink
        self._open: dict[str, dict[str, tuple[str, Attempt]]] = {}
        self._count = 0
        self._homes: dict[str, tuple[str, str]] = {}
        self._warned: set[str] = set()
        self._unused: list[Finding] = []

    def checked(self, outcome: Outcome, worker: str, retries: int, *, started: bool) -> None:
        cards = [seat.card for seat in outcome.seats]
        attempt = Attempt(
            worker=worker,
            node=outcome.node,
            node_id=outcome.node_id,
            pid=outcome.pid,
            cards=[CardUse(device=c.id, uuid=c.uuid, model=c.name, total_memory=c.total) for c in cards],
            share=outcome.share,
            retries=retries,
            check_s=outcome.check_s,
            findings=[fault.finding for fault in outcome.faults],
            start=outcome.start,
            end=None if started else outcome.start + (outcome.check_s or 0),
            torch=outcome.torch,
            driver=outcome.driver,
            started=started,
        )
        self.ended(outcome.key, outcome.role)
        self._count += 1
        name = f"{outcome.key}-{self._count}"
        if started:
            self._open.setdefault(outcome.key, {})[outcome.role] = name, attempt
        self._sink.record(name, attempt)
        self.saw_cards(outcome.node_id, outcome.node, cards)

    def used(self, usage: Usage) -> None:
        if usage.role not in self._open.get(usage.key, {}):
            return
        name, attempt = self._open[usage.key][usage.role]
        for card, use in zip(attempt.cards, usage.cards, strict=True):
            card.used = "unknown" if use.used == "no" and not usage.conclusive else use.used
            card.peak_memory = use.peak
        attempt.findings = [self._unused_finding(attempt, card) for card in attempt.cards if card.used == "no"]
        self._sink.record(name, attempt)
        if usage.final:
            self.ended(usage.key, usage.role)
        if self._spec.if_unused == "error":
            self._unused += attempt.findings
        elif self._spec.if_unused == "warn" and attempt.findings:
            self._warn_once(attempt.findings)

    def variable_set(self, message: VariableSet, worker: str) -> None:
        """Each variable is named once a run."""
        if (name := message.name) in self._warned:
            return
        self._warned.add(name)
        setting = f"{name}={reprlib.repr(message.value)}"
        if name in KEPT:
            change = f"unsets {name}" if message.value is None else f"sets {setting}"
            self._sink.say(f"{worker} {change}. That is ignored: a worker keeps the cards that Ray gave it.")
            return
        found = f"{setting} was set after raygpu's check had started CUDA, so it has no effect in this process."
        fix = (
            "export it before Ray starts, or put it in the runtime_env's env_vars; "
            'or set check="subprocess", which leaves the start of CUDA to your code.'
        )
        self._sink.warn([Finding("late-setting", found, fix, worker=worker)])

    def ended(self, key: str, role: str | None = None) -> None:
        """Close the attempts under a key, or just one of them."""
        attempts = self._open.get(key, {})
        for each in [each for each in attempts if role in (None, each)]:
            name, attempt = attempts.pop(each)
            attempt.end = time.time()
            self._sink.record(name, attempt)
        if not attempts:
            self._open.pop(key, None)

    def raise_if_unused(self) -> None:
        if findings := self._unused:
            self._unused = []
            raise error_for(findings)

    def saw_cards(self, node_id: str, host: str, cards: Iterable[Card]) -> None:
        """Warn when two nodes advertise one card, as pods with no GPU limit do."""
        for card in cards:
            first_id, first_host = self._homes.setdefault(card.uuid, (node_id, host)) if card.uuid else (node_id, "")
            if first_id != node_id and not card.is_divided:
                found = f"nodes {first_host} ({first_id[:8]}) and {host} ({node_id[:8]}) both advertise {card.uuid}."
                fix = "give each node its own cards, with a GPU limit for each pod or a mask for each `ray start`."
                self._warn_once([Finding("shared-device", found, fix, host, card.id)])

    def _warn_once(self, findings: list[Finding]) -> None:
        if findings[0].code not in self._warned:
            self._warned.add(findings[0].code)
            self._sink.warn(findings)

    @staticmethod
    def _unused_finding(attempt: Attempt, card: CardUse) -> Finding:
        if any(other.used == "yes" for other in attempt.cards):
            found, fix = "the worker holds several cards, and put nothing on this one.", "lower gpus_per_worker."
        else:
            found = "the worker holds the card, and has put nothing on it."
            fix = "move the model and its data there, with .to(raygpu.get_device()), or set gpus_per_worker=0."
        return Finding("gpu-unused", found, fix, attempt.node, card.device, attempt.worker, card.model)
