"""Watches over a run's workers: gives them their orders, judges their checks, and minds every wait.

It lives where the run's workers are started: the driver, or for Train its controller.
"""

from __future__ import annotations

import math
import time
import uuid
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import PlacementGroup

from raygpu._check import diagnosis
from raygpu._check.examine import fault_at
from raygpu._check.mailbox import Mailbox
from raygpu._check.order import Fault, InnerTrainer, Message, Needs, Order, Outcome, Usage, VariableSet
from raygpu._check.worker import CHECKS, check
from raygpu._cluster import fit, steering
from raygpu._cluster.claiming import claim_idle
from raygpu._cluster.evidence import Evidence
from raygpu._cluster.fit import Request
from raygpu._cluster.journal import Sink
from raygpu._cluster.placer import Placer
from raygpu._cluster.pool import Pool
from raygpu._cluster.recovery import Blame, CardKey, Decision, Recovery
from raygpu._cluster.shipping import call_in
from raygpu.errors import Finding, RayGpuError, Scope, error_for, fault, listed
from raygpu.spec import GpuSpec

NOT_STARTED = "Your function was not started. `raygpu doctor` checks every card."
_FIRST_NOTICE_S, _NOTICE_S = 5.0, 30.0
_LEAST_WAIT_S = 3.0  # placing takes a moment even when the cards are free
_POLL_S = 0.02
_SLACK_S = 5.0
_SPARE_WAIT_S = 15.0


@dataclass(frozen=True)
class Terms:
    """All that a supervisor needs, in a form that can be sent to another process."""

    spec: GpuSpec
    pool: Pool
    mailbox: Mailbox
    cap: int | None = None


class Supervisor:
    def __init__(self, terms: Terms, sink: Sink) -> None:
        self.terms, self.sink = terms, sink
        self.placer = Placer(terms.pool)
        self.evidence = Evidence(terms.spec, sink)
        self._recovery = Recovery(terms.spec.max_retries, exhaustive=terms.spec.fallback == "cpu")
        self._names: dict[str, str] = {}
        self._inbox: dict[str, dict[tuple[str, int], tuple[float, Outcome]]] = {}
        self._concluded: set[tuple[int, float]] = set()
        self._losses = terms.mailbox.losses
        self.inner_trainers: dict[str, Request] = {}
        """By key, what the trainers inside trials need."""
        self._waiting_since: float | None = None
        self._next_notice = 0.0
        for node_id, survey in terms.pool.surveys.items():
            self.evidence.saw_cards(node_id, survey.machine.host, survey.cards.values())

    def order(self, gpus: float, name: str = "") -> Order:
        """An order with a new key. Workers that start together share it, and differ in their `role`."""
        spec, key = self.terms.spec, uuid.uuid4().hex
        self._names[key] = name
        return Order(
            gpus,
            spec.check,
            self.terms.pool.allow_lists,
            Needs(spec.gpu_memory, self.terms.cap, spec.memory_wait_s, spec.check_timeout_s),
            isolate=self._recovery.isolate,
            watch_use=spec.if_unused != "ignore",
            mailbox=self.terms.mailbox,
            key=key,
        )

    def pump(self) -> None:
        """Read the mailbox. Raises `gpu-unused` if the spec makes that an error."""
        self.read_mail()
        self.evidence.raise_if_unused()

    def read_mail(self) -> None:
        messages = self.terms.mailbox.drain(CHECKS)
        if self._losses != self.terms.mailbox.losses:  # the end of a call may be among the lost messages
            self._losses = self.terms.mailbox.losses
            self.inner_trainers.clear()
            for key, inbox in self._inbox.items():
                self._inbox[key] = {sender: each for sender, each in inbox.items() if each[1].state == "done"}
        for arrived, message in messages:
            self.accept(message, arrived)

    def may_have_missed(self, key: str, *, expected: bool) -> bool:
        """Whether the workers had better be asked for their verdicts. `expected`: there must be one by now."""
        self.read_mail()
        has_one = any(each.state == "done" for _, each in self._inbox.get(key, {}).values())
        return bool(self._losses) or (expected and not has_one)

    def hear(self, verdicts: Iterable[Outcome]) -> None:
        """Take in outcomes that came straight from their workers. The mailbox's copies of them are ignored."""
        self.read_mail()
        for each in verdicts:
            self.accept(each, time.time())

    def accept(self, message: Message, arrived: float) -> None:
        if isinstance(message, Usage):
            self.evidence.used(message)
        elif isinstance(message, VariableSet):
            self.evidence.variable_set(message, self._label(message))
        elif isinstance(message, InnerTrainer):
            self.inner_trainers.pop(message.key, None)
            if message.bundles:
                self.inner_trainers[message.key] = Request(message.bundles)
        elif (message.pid, message.start) not in self._concluded:
            self._accept_outcome(message, arrived)

    def _accept_outcome(self, message: Outcome, arrived: float) -> None:
        inbox = self._inbox.setdefault(message.key, {})
        for (role, pid), (then, earlier) in inbox.items():
            if role == message.role and pid != message.pid and earlier.state == "calling":  # Ray has restarted it
                inbox[role, pid] = then, self._cut_short(earlier, arrived - then)
        inbox[message.role, message.pid] = arrived, message
        if message.note:
            self.sink.say(f"{self._label(message)} on {message.node} {message.note}")

    def outcomes(self, key: str, *, ended: bool = False, name: str | None = None) -> list[Outcome]:
        """The checks under a key that have concluded since the last call.

        With `ended`, those workers are done or dead, so one that was inside a CUDA call hung or crashed there.
        """
        self.pump()
        if name is not None:
            self._names[key] = name
        concluded = []
        inbox = self._inbox.get(key, {})
        for sender, (arrived, outcome) in list(inbox.items()):
            if outcome.state == "calling" and (ended or self._is_overdue(arrived)):
                outcome = self._cut_short(outcome, time.time() - arrived)
            if outcome.state == "done" or ended:
                del inbox[sender]
            if outcome.state == "done":
                self._concluded.add((outcome.pid, outcome.start))
                worker = self._label(outcome)
                faults = tuple(
                    replace(each, finding=replace(each.finding, worker=each.finding.worker or worker))
                    for each in outcome.faults
                )
                concluded.append(replace(outcome, faults=faults))
        if not inbox:
            self._inbox.pop(key, None)
        return sorted(concluded, key=lambda each: (len(each.role), each.role))

    def has_news(self, key: str | None) -> bool:
        return bool(self._inbox.get(key or ""))

    def troubled(self) -> list[str]:
        """The keys under which a check has failed, as of the last `pump`."""
        return [
            key for key, inbox in self._inbox.items() if self.is_stuck(key) or any(o.faults for _, o in inbox.values())
        ]

    def is_stuck(self, key: str) -> bool:
        """Whether a worker has outlasted its own watchdog, as one does that is stuck inside the driver."""
        return any(
            each.state == "calling" and self._is_overdue(then) for then, each in self._inbox.get(key, {}).values()
        )

    def _is_overdue(self, since: float) -> bool:
        return time.time() - since > self.terms.spec.check_timeout_s + _SLACK_S

    def _cut_short(self, outcome: Outcome, silent_s: float) -> Outcome:
        timeout_s = self.terms.spec.check_timeout_s
        finding = diagnosis.hung(timeout_s) if silent_s >= timeout_s else diagnosis.crashed("died in a CUDA call.")
        sure = len(outcome.seats) == 1 and not outcome.sees_others
        faults = (replace(fault_at(finding, outcome.node, outcome.seats), sure=sure),)
        return replace(outcome, state="done", faults=faults, check_s=time.time() - outcome.start)

    def _label(self, outcome: Outcome | VariableSet) -> str:
        return ", ".join(filter(None, [self._names.get(outcome.key), outcome.role]))

    def judge(
        self, unit: Hashable, outcomes: Sequence[Outcome], request: Request, note: str = NOT_STARTED
    ) -> float | None:
        """None if the workers may start, else the seconds to let pass before a retry. Raises if the run is over.

        `request` is the least that the unit needs.
        """
        outcomes = _exonerated(outcomes)
        blames = [_blame(outcome, each) for outcome in outcomes for each in outcome.faults]
        for outcome in outcomes:
            self.evidence.checked(outcome, self._label(outcome), self._recovery.retries(unit), started=not blames)
        blamed = {card for blame in blames for card in blame.cards}
        if not any(blame.finding.code == "forbidden-device" for blame in blames):
            self._recovery.worked({(o.node_id, s.ray_id) for o in outcomes if not o.faults for s in o.seats} - blamed)
        if not blames:
            self._recovery.started(unit)
            return None

        pool = self.terms.pool
        pool.refresh()

        def holds(cards: Collection[CardKey], nodes: Collection[str]) -> bool:
            for line in claim_idle(pool, request, 1, cards, nodes):
                self.sink.say(line)
            return fit.misfit(request, pool.nodes(cards, nodes)) is None

        decision = self._recovery.failed(unit, blames, holds)
        pool.avoid(decision.cards, decision.nodes, self._recovery.causes)
        findings = list(dict.fromkeys(blame.finding for blame in blames))
        if not decision.retry:
            nothing_works = not self._recovery.any_worked and self._the_rest_fail(findings)
            raise error_for(list(dict.fromkeys(findings + pool.causes)), note, no_usable_gpu=nothing_works)
        self.sink.say(_retry_text(findings, decision))
        return decision.delay_s

    def _the_rest_fail(self, findings: Sequence[Finding]) -> bool:
        """Cards may be left that are too few for the request, and untried. Only `fallback` needs to know of them."""
        pool, one = self.terms.pool, Request([{"GPU": 1}])
        is_hardware = all(each.scope not in (Scope.REQUEST, Scope.PLACEMENT) for each in findings)
        while pool.card_count() and self.terms.spec.fallback == "cpu" and is_hardware:
            if (group := self.obtain(one, _SPARE_WAIT_S)) is None:
                self.placer.withdraw(one)
                break
            order = replace(self.order(1), mode="subprocess", mailbox=None, watch_use=False)
            try:
                node_id, ray_ids = steering.read_places([(group, 0)])[0] or ("", [])
                if not node_id or not ray.get(call_in(group, check, order)):
                    break
                pool.avoid([(node_id, each) for each in ray_ids], [])
            finally:
                self.placer.give_back(group)
        return not pool.card_count()

    def obtain(self, request: Request, patience_s: float = math.inf) -> PlacementGroup | None:
        """Wait for a group on usable cards. If patience runs out, the request stays open."""
        if request not in self.placer.unmet() and not self.placer.is_ready(request):
            self.placer.ask(request)
        deadline = time.monotonic() + patience_s
        while not self.placer.is_ready(request):
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_S)
            self.placer.poll()
            self.mind_the_wait([request] if request in self.placer.unmet() else [])
        self.mind_the_wait([])
        return self.placer.take(request)

    def mind_the_wait(self, unmet: Sequence[Request]) -> None:
        """Call this often, with what the run is stuck on. It speaks up, and raises if the wait is in vain."""
        now = time.monotonic()
        if not unmet:
            self._waiting_since = None
            return
        self.terms.pool.verify_pins()
        if self._waiting_since is None:
            self._waiting_since, self._next_notice = now, now + _FIRST_NOTICE_S
        waited, limit = now - self._waiting_since, self.terms.spec.wait_timeout_s
        if limit is not None and waited > max(limit, _LEAST_WAIT_S) and not self.placer.is_steering:
            raise self._timed_out(unmet[0], limit)
        if now >= self._next_notice:
            self._next_notice = now + _NOTICE_S
            self.sink.say(f"waiting for {waited:.0f} s: {self._shortage(unmet[0])}")

    def _timed_out(self, request: Request, limit: float) -> RayGpuError:
        fix = "see what holds them (`ray status`), ask for less, or raise wait_timeout_s."
        return fault("wait-timeout", f"after {limit:g} s, {self._shortage(request)}", fix)

    def _shortage(self, request: Request) -> str:
        pool = self.terms.pool
        nodes, needed = pool.nodes(), fit.total(request.bundles)
        free = fit.total(node.resources for node in steering.free_nodes(nodes))
        text = f"needed {request}; free in Ray: {fit.bundle_text(free, [n for n in needed if ':' not in n])}"
        if request.gpus and (pool.fence().barred or pool.fence().shut):
            text += f", but this run may use only {pool.description()}"
        if fit.misfit(request, nodes):
            return f"{text}. " + ("The autoscaler has to add a node." if pool.can_grow() else "A node has left.")
        return f"{text}. " + ("It is being placed." if self.placer.is_steering else "Other work holds the rest.")

    def close(self) -> None:
        self.placer.close()


def _blame(outcome: Outcome, found: Fault) -> Blame:
    cards = tuple((outcome.node_id, ray_id) for ray_id in found.ray_ids)
    end = outcome.start + (outcome.check_s or 0)
    return Blame(found.finding, outcome.node_id, cards, found.sure, outcome.start, end)


def _exonerated(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Clear the workers whose CUDA failed to start only because it could see a neighbour's bad card."""
    guilty = {outcome.node_id for outcome in outcomes for each in outcome.faults if each.sure}
    return [replace(o, faults=tuple(f for f in o.faults if f.sure)) if o.node_id in guilty else o for o in outcomes]


def _retry_text(findings: Sequence[Finding], decision: Decision) -> str:
    first = findings[0]
    action = (
        "avoiding the node from now on" if decision.nodes else "avoiding the card from now on" if decision.cards else ""
    )
    where = listed([finding.place for finding in findings], 3)
    return (
        f"[{first.code}] {where}: {first.found.rstrip('.')}. Retrying in a fresh process{action and f', and {action}'}."
    )
