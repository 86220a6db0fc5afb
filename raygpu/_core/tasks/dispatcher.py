"""Leads each call to its end. Ray queues, places and retries it; this says when, and judges where it lands."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from raygpu._core.capacity import Request
from raygpu._core.events import CallEnded, Emit, Said, Usage, Warned
from raygpu._core.ports import Clock
from raygpu._core.tasks.calls import MOST_MOVES, Arrived, Call, CallEvent, Gone, TaskMailbox
from raygpu._core.tasks.entries import Entries, Entry
from raygpu._core.tasks.turns import Turns
from raygpu._core.tasks.waits import Waits
from raygpu.errors import Finding, RayGpuError, error_for, fault

if TYPE_CHECKING:
    from raygpu._core.session import Session

_MOST_RELEASED = 1000  # enough for an autoscaler to go by
_LOOKAHEAD = 64
_REFUSAL_S = 10.0
_LAG_S = 0.5
_KEEP_CLAIMS_S = 1.0
_UNUSED_CALLS = 3
_IN_A_GROUP = "Its placement group fixes its cards, so it cannot move. Remove the group and make a new one."


class Dispatcher:
    def __init__(self, session: Session, mailbox: TaskMailbox, emit: Emit, clock: Clock) -> None:
        self._session, self._cluster, self._mailbox, self._emit, self._clock = (
            session,
            session.cluster,
            mailbox,
            emit,
            clock,
        )
        self._entries = Entries()
        self._waits = Waits(session, self._entries, emit, clock)
        self._turns = Turns(self._entries, self._cluster, mailbox, clock)
        self._groups: dict[str, Call] = {}
        self.moved = self._entries.moved
        self._refused: dict[str, tuple[RayGpuError, float]] = {}
        """By key, each with the time at which it is cancelled if no process has come to raise the error."""
        self._unused: Counter[str] = Counter()
        self._open: Counter[str] = Counter()
        self._used: set[str] = set()
        """These three go by label."""
        self._busy_at = self._ended_at = -math.inf
        self.has_steered = False
        self.refusal: RayGpuError | None = None
        """The latest error that has kept a call from starting."""

    @property
    def labels(self) -> list[str]:
        """Of all the calls so far."""
        return list(self._open)

    @property
    def _is_waited_for(self) -> bool:
        return bool(self._groups or self._entries.requests("held", "moving", "released"))

    @property
    def is_about_to_steer(self) -> bool:
        """Ray shows a card as free only a moment after its task has ended."""
        is_recent = self._clock.monotonic() - self._ended_at < _LAG_S
        return self._turns.is_on or (is_recent and bool(self._entries.requests("held", "moving")))

    @property
    def holds_back_detached(self) -> bool:
        calls = [*self._groups.values(), *(each.call for each in self._entries.all("held", "released", "moving"))]
        return any(each.is_detached for each in calls)

    # News.

    def accept(self, event: CallEvent) -> None:
        if isinstance(event, Gone):
            self._gone(event)
        elif event.call.kind == "group":
            self._groups[event.call.key] = event.call
            self._cluster.placer.ask(event.call.request, poll=False)
        elif isinstance(event, Arrived):
            self._arrived(self._entry(event.call), event)
        elif event.call.key not in self._entries.by_key:
            self._entries.set(self._entry(event.call), "held" if event.has_ticket else "released")

    def _entry(self, call: Call) -> Entry:
        self._open[call.label] += call.key not in self._entries.by_key
        return self._entries.open(call)

    def _gone(self, event: Gone) -> None:
        self._refused.pop(event.key, None)
        if group := self._groups.pop(event.key, None):
            self._cluster.placer.withdraw(group.request)
            self._mailbox.answer(event.key)
        if entry := self._entries.by_key.get(event.key):
            if event.has_crashed:
                self._emit(Said(f"{entry.call.label} has died with no restart left. Ray may say that it was killed."))
                if entry.launch:
                    self._session.recovery.died(entry.launch)
            self._entries.set(entry, "over")

    def judged(self, usage: Usage) -> Usage:
        """One call may well have nothing to do. So a card is unused only if no call of the function uses one."""
        if (entry := self._entries.by_key.get(usage.key)) is None:
            return usage
        label, uses = entry.call.label, {each.used for each in usage.cards}
        if "yes" in uses:
            self._used.add(label)
        if usage.outcome == "running":
            return replace(usage, conclusive=usage.conclusive and label not in self._used)
        self._unused[label] += uses == {"no"}
        is_last = self._open[label] - sum(each.call.label == label for each in self._entries.all("over")) == 1
        is_telling = "yes" in uses or (label not in self._used and (is_last or self._unused[label] >= _UNUSED_CALLS))
        if usage.outcome == "finished":
            self._turns.ended(entry)
        self._entries.set(entry, "over")
        return replace(usage, conclusive=usage.conclusive and is_telling)

    # A process has got the call.

    def _arrived(self, entry: Entry, arrival: Arrived) -> None:
        call, session, has_crashed = entry.call, self._session, entry.stage == "running" and not arrival.has_failed
        entry.arrival = arrival
        self._entries.set(entry, "running")
        self._waits.reset(call.request)
        try:
            if call.key in self._refused:
                raise self._refused.pop(call.key)[0]
            if entry.launch and not session.judge(entry.launch, ended=True):
                entry.not_before = self._clock.monotonic() + entry.launch.pause_s
            elif entry.launch and has_crashed and any(w.outcome == "running" for w in session.running.of(entry.launch)):
                session.recovery.died(entry.launch)
            self._answer(entry, arrival)
        except RayGpuError as error:
            self.refusal = error
            self._mailbox.answer(arrival.token, error)
            self._entries.set(entry, "over")

    def _answer(self, entry: Entry, arrival: Arrived) -> None:
        call, cluster = entry.call, self._cluster
        cards = [(arrival.node_id, each) for each in arrival.ray_ids]
        if call.is_in_group and any(map(cluster.is_avoided, cards)):
            raise error_for(cluster.causes, _IN_A_GROUP)
        if not call.is_in_group:
            cluster.admit(call.request, 1, wait=False)
        is_misplaced = not call.is_in_group and not all(cluster.is_usable(card, call.request) for card in cards)
        if is_misplaced or arrival.has_failed or arrival.needs_fresh_process:
            if arrival.moves >= MOST_MOVES:
                found = f"{call.label} has been placed {MOST_MOVES} times, and never on a card that it could use."
                raise fault("forbidden-device", found, "start Ray with only the cards that the job may use.")
            self._entries.set(entry, "moving")
            return
        cluster.own_process(arrival.node_id, arrival.pid)
        plan: dict[str, Any] = {"key": call.key, "limits": cluster.named_limits, "sees_own_cards_only": True}
        if entry.launch is None:
            entry.launch = self._session.launch(call.key, call.request.gpus, call.request, **plan)
            entry.launch.name, entry.launch.is_never_ended, entry.launch.is_call = call.label, True, True
        self._mailbox.answer(arrival.token, replace(entry.launch.plan, isolate=self._session.must_isolate))

    # Time passes.

    def poll(self) -> None:
        """Call it after each reading of the mailbox."""
        self._judge_checks()
        for entry in list(self._entries.all("over")):
            self._close(entry)
        for key in [key for key, (_, due) in self._refused.items() if due <= self._clock.monotonic()]:
            self._mailbox.cancel(key)
            self._gone(Gone(key))
        for entry in [each for each in self._entries.all("moving") if each.call.is_in_group]:
            if entry.not_before <= self._clock.monotonic():
                self._turns.release(entry)
        self._cluster.placer.poll()
        waiting = self._entries.requests("held", "moving", "released")
        steered = [request for request in waiting if self._serve(request)]
        self.has_steered |= bool(steered)
        self._turns.poll(steered)
        # An autoscaler cannot see calls that are held back. The placer also looks for new nodes while any waits.
        held = {each: min(len(self._entries.at("held", each)), _LOOKAHEAD) * (each in steered) for each in waiting}
        self._cluster.placer.expect(Counter(held))
        for call in list(self._groups.values()):
            self._serve_group(call)
        self._waits.keep({*waiting, *(each.request for each in self._groups.values())})
        self._mind_claims()

    def _judge_checks(self) -> None:
        """A process that passes goes on without asking. One that fails arrives again, and is judged then."""
        for entry in list(self._entries.all("running", "over")):
            if (
                entry.launch
                and self._session.has_new_verdict(entry.launch)
                and not self._session.has_failed(entry.launch)
            ):
                self._session.judge(entry.launch)

    def _close(self, entry: Entry) -> None:
        if entry.launch and self._session.recovery.is_pending(entry.launch):
            return
        if entry.launch:
            self._session.discard(entry.launch)
            self._emit(CallEnded(entry.call.key))
        self._open[entry.call.label] -= 1
        self._ended_at = self._clock.monotonic()
        self._entries.drop(entry)

    def _serve(self, request: Request) -> bool:
        """Release what needs no steering. True if calls are left that do."""
        entries, cluster = self._entries, self._cluster
        waiting = [
            each for stage in ("held", "moving", "released") for each in islice(entries.at(stage, request), _LOOKAHEAD)
        ]
        if not (waiting := [each for each in waiting if not (each.call.is_in_group or each.call.key in self._refused)]):
            return False
        try:
            if self._session.error:
                raise self._session.error
            cluster.admit(request, len(waiting), wait=False)
            if cluster.is_idle:
                cluster.follow_idle(request, len(waiting) + len(entries.at("running", request)))
            self._waits.spend(waiting[0].call)
        except RayGpuError as error:
            self._refuse(request, error)
            return False
        if cluster.decoys.are_needed(request):
            return True
        room = _MOST_RELEASED - len(entries.at("released", request))
        for entry in [*self._turns.due_to_move(request), *islice(entries.at("held", request), max(room, 0))]:
            self._turns.release(entry)
        return False

    def _refuse(self, request: Request, error: RayGpuError) -> None:
        """Only a process can raise an error as a call's own. A call that Ray gives none is cancelled."""
        self._warn_of(error, "The calls that wait for this are refused.")
        can_arrive = error.code != "wait-timeout" and self._cluster.fits_in_ray(request)
        for entry in [each for stage in ("held", "moving", "released") for each in self._entries.at(stage, request)]:
            if entry.call.is_in_group or entry.call.key in self._refused:
                continue
            if entry.stage == "moving" and entry.arrival:
                self._mailbox.answer(entry.arrival.token, error)
                self._entries.set(entry, "over")
                continue
            self._refused[entry.call.key] = error, self._clock.monotonic() + _REFUSAL_S * can_arrive
            if can_arrive and entry.stage == "held":
                self._turns.release(entry)

    def _warn_of(self, error: RayGpuError, note: str) -> None:
        self.refusal = error
        first: Finding = error.findings[0]
        self._session.running.once(f"{first.code} {first.found}", Warned(error.findings, note))

    def _serve_group(self, call: Call) -> None:
        placer = self._cluster.placer
        try:
            self._cluster.admit(call.request, 1, wait=False)
            if self._cluster.is_idle:
                self._cluster.follow_idle(call.request, len(self._groups))
            if not placer.is_ready(call.request):
                self._waits.spend(call)
                return
            self._mailbox.answer(call.key, placer.hand_over(call.request))
            self._waits.reset(call.request)
        except RayGpuError as error:
            self.refusal = error
            self._mailbox.answer(call.key, error)
            placer.withdraw(call.request)
        del self._groups[call.key]

    def _mind_claims(self) -> None:
        """Idle cards are let go between the job's stages, as its trainers and sweeps claim their own.

        An actor's card needs no claim, since its context shows there.
        """
        if self._is_waited_for or any(each.call.kind == "task" for each in self._entries.all("running")):
            self._busy_at = self._clock.monotonic()
        elif self._clock.monotonic() - self._busy_at > _KEEP_CLAIMS_S:
            self._busy_at = math.inf
            self._cluster.give_up_claims()

    def close(self) -> None:
        self._turns.end()
        self._judge_checks()
        for entry in self._entries.by_key.values():
            if entry.launch:
                entry.launch.work.is_done = entry.call.kind == "actor"
        for entry in list(self._entries.all("over")):
            self._close(entry)
