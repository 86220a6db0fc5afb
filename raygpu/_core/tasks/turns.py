"""Steering calls onto usable cards. A turn lays decoys, and lets as many calls into Ray's queue as there is room for.

Ray can then place them nowhere else. Decoys keep colleagues off their cards, so a turn is short.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from raygpu._core import capacity
from raygpu._core.capacity import Request
from raygpu._core.policy import CardKey
from raygpu._core.ports import Clock, Cluster
from raygpu._core.tasks.calls import MOVE, TaskMailbox
from raygpu._core.tasks.entries import Entries, Entry

_LINGER_S = 0.5  # Ray's figures lag, and a short task may make room for the next
_LONGEST_S = 3.0
_PAUSE_S = 0.1
_YIELD_S = 3.0
_BLIND_RETRY_S = 5.0


def slots(room: Mapping[CardKey, float], gpus: float) -> int:
    """How many calls fit. A share cannot span cards, and a call cannot span nodes."""
    if gpus < 1:
        return sum(max(capacity.units(each), 0) // capacity.units(gpus) for each in room.values())
    whole = Counter(node_id for (node_id, _), each in room.items() if capacity.units(each) >= capacity.units(1))
    return sum(count // int(gpus) for count in whole.values())


@dataclass
class _Turn:
    request: Request
    slots: int
    start: float
    last_release: float
    released: list[Entry] = field(default_factory=list)


class Turns:
    def __init__(self, entries: Entries, cluster: Cluster, mailbox: TaskMailbox, clock: Clock) -> None:
        self._entries, self._cluster, self._mailbox, self._clock = entries, cluster, mailbox, clock
        self._turn: _Turn | None = None
        self._next_turn = 0.0
        self._tried: dict[Request, tuple[float, object]] = {}

    @property
    def is_on(self) -> bool:
        return self._turn is not None

    def release(self, entry: Entry) -> None:
        """Into Ray's queue: for the first time, or again."""
        if entry.stage == "moving" and entry.arrival:
            entry.moves += 1
            self._entries.moved.append(entry.arrival)
            self._mailbox.answer(entry.arrival.token, MOVE)
        else:
            self._mailbox.answer(entry.call.key)
        self._entries.set(entry, "released")

    def due_to_move(self, request: Request) -> list[Entry]:
        due = (each for each in self._entries.at("moving", request) if each.not_before <= self._clock.monotonic())
        return [each for each in due if not each.call.is_in_group]

    def ended(self, entry: Entry) -> None:
        """A task's cards come free as it returns."""
        if self._turn and self._turn.request == entry.call.request and self._usable([entry]) == entry.shares:
            self._turn.slots += 1

    def poll(self, requests: Iterable[Request]) -> None:
        """`requests` need steering, and have calls that wait."""
        if self._turn is None and self._clock.monotonic() >= self._next_turn:
            for request in sorted(requests, key=lambda each: self._tried.get(each, (0.0,))[0]):
                if self._may_have_room(request):
                    self._begin(request)
                    break
        if self._turn:
            self._go_on(self._turn)

    def _usable(self, entries: Iterable[Entry]) -> dict[CardKey, float]:
        shares: dict[CardKey, float] = defaultdict(float)
        for entry in entries:
            for card, share in entry.shares.items():
                if self._cluster.is_usable(card, entry.call.request):
                    shares[card] += share
        return shares

    def _may_have_room(self, request: Request) -> bool:
        """Decoys disturb the neighbours, so they are laid only when something has changed, or after a good while."""
        movers = self.due_to_move(request)
        if not (movers or self._entries.at("held", request)):
            return False
        staying = (each for each in self._entries.all("running", "moving") if each not in movers)
        taken = sum(self._usable(each for each in staying if not each.call.is_in_group).values())
        taken += request.gpus * (0 if movers else len(self._entries.at("released", request)))
        if capacity.units(self._cluster.card_count(request) - taken) < capacity.units(request.gpus):
            return False
        now, free = self._clock.monotonic(), self._cluster.decoys.free_gpus()
        tried, seen = self._tried.get(request, (0.0, None))
        picture = free, [each.arrival for each in movers]
        is_enough = sum(free.values()) + sum(self._usable(movers).values()) >= request.gpus
        if not is_enough or (seen == picture and now - tried < _BLIND_RETRY_S):
            return False
        self._tried[request] = now, picture
        return True

    def _begin(self, request: Request) -> None:
        decoys, movers = self._cluster.decoys, self.due_to_move(request)
        room = defaultdict(float, decoys.lay(request))
        for card, share in self._usable(movers).items():
            room[card] += share
        if not (count := slots(room, request.gpus)):
            self.end()
            return
        # Those that hold a usable card all go, as the room was counted with their cards.
        movers.sort(key=lambda each: not self._usable([each]))
        going = [each for place, each in enumerate(movers) if place < count or self._usable([each])]
        wrong = [each.shares for each in going if self._usable([each]) != each.shares]
        with decoys.inheriting(wrong):
            for each in going:
                self.release(each)
        self._tried[request] = (now := self._clock.monotonic()), None
        self._turn = _Turn(request, count - len(going), now, now, going)

    def _go_on(self, turn: _Turn) -> None:
        now = self._clock.monotonic()
        may_feed = now - turn.start < _LONGEST_S and not self._entries.at("moving", turn.request)
        count = max(turn.slots, 0) if may_feed or not turn.released else 0
        for entry in list(islice(self._entries.at("held", turn.request), count)):
            self.release(entry)
            turn.released.append(entry)
            turn.slots, turn.last_release = turn.slots - 1, now
        if now - turn.last_release < _LINGER_S and self._entries.at("held", turn.request):
            return
        # A call that waits for a CPU outlasts the decoys, lands wrongly and moves. So each move doubles their time.
        moves = [each.moves for each in turn.released if each.stage == "released"]
        if moves and now - turn.last_release < _LONGEST_S * 2 ** max(moves):
            left = (turn.slots + 1) * turn.request.gpus
            if now - turn.last_release < _LINGER_S or self._cluster.decoys.free_for(turn.request) >= left:
                return
        self.end()

    def end(self) -> None:
        self._cluster.decoys.lift()
        has_to_yield = self._turn is not None and self._cluster.decoys.others_wait()
        self._turn, self._next_turn = None, self._clock.monotonic() + (_YIELD_S if has_to_yield else _PAUSE_S)
