"""Who holds each card's memory: the sweep's own processes, or strangers."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field

from raygpu._core.policy import CardKey
from raygpu._devices.idle import why_busy
from raygpu._devices.nvml import Card, Holder
from raygpu._devices.sizes import CONTEXT_ALLOWANCE, rough_size
from raygpu.errors import listed

_EXIT_S = 15.0  # a process keeps its memory for a while after its trial has ended
_RAYS, _RAYGPUS = "ray::", "ray::raygpu"  # how the names of Ray's workers begin, and of those that try a card


@dataclass(eq=False)
class CardState:
    key: CardKey
    host: str
    card: Card
    read_at: float = -math.inf
    """By its node's clock."""
    taken: int = 0
    """The bytes that are not the sweep's: the driver's reserve, and what strangers hold."""
    best_room: int = 0
    """The most that the sweep has ever had of it. No more than that can be waited for."""
    strangers: tuple[Holder, ...] = ()
    has_stranger: bool = False
    """It may be one that NVML does not list."""
    measured_context: int | None = None
    percents: deque[int] = field(default_factory=lambda: deque(maxlen=2))
    """The latest readings of its utilisation."""

    @property
    def room(self) -> int:
        """0 where NVML has no figures."""
        return max((self.card.total or 0) - self.taken, 0)

    @property
    def context(self) -> int:
        return CONTEXT_ALLOWANCE if self.measured_context is None else self.measured_context

    @property
    def name(self) -> str:
        return f"GPU {self.card.id} on {self.host}"

    @property
    def held_by(self) -> str:
        return listed(self.strangers, 3) or f"a process that NVML does not list ({rough_size(self.taken)})"


@dataclass
class _Process:
    cards: Collection[CardKey] = ()
    held: float = math.inf
    """The most that it is known to have held, without its context."""


class Occupancy:
    """In a container NVML may show the host's pids, or none. Then only the counts and the sums can be compared."""

    def __init__(self, driver: tuple[str, int] | None = None) -> None:
        """`driver` is the node id and pid of the user's own process, which is no colleague."""
        self.cards: dict[CardKey, CardState] = {}
        self.has_unchecked_workers = False
        """Then any of Ray's workers may be a trial's own."""
        self._driver = driver
        self._processes: dict[str, dict[int, _Process]] = defaultdict(dict)
        self._leaving: deque[tuple[float, str, int]] = deque()
        self._shows_our_pids: set[str] = set()

    def add_card(self, key: CardKey, host: str, card: Card) -> CardState:
        if key not in self.cards:
            self.cards[key] = CardState(key, host, card)
            self.saw(key, card, -math.inf)
        return self.cards[key]

    def started(self, node_id: str, pid: int, cards: Collection[CardKey]) -> None:
        self._processes[node_id].setdefault(pid, _Process()).cards = cards

    def holds(self, node_id: str, pid: int, size: int) -> None:
        if process := self._processes[node_id].get(pid):
            process.held = size

    def ended(self, node_id: str, pid: int, now: float) -> None:
        self._leaving.append((now + _EXIT_S, node_id, pid))

    def forget_exited(self, now: float) -> None:
        while self._leaving and self._leaving[0][0] < now:
            _, node_id, pid = self._leaving.popleft()
            self._processes[node_id].pop(pid, None)

    def own_on(self, key: CardKey) -> int:
        """How many of the sweep's processes are on a card, or have only just left it."""
        return sum(key in each.cards for each in self._processes[key[0]].values())

    def saw(self, key: CardKey, card: Card, read_at: float) -> None:
        state = self.cards[key]
        if read_at < state.read_at or card.total is None or card.free is None:
            return
        state.card, state.read_at = card, read_at
        used, processes = card.total - card.free, self._processes[key[0]]
        ours = [each for each in card.holders if self._is_ours(key[0], each)]
        if any(each.pid in processes and each.used for each in ours):
            self._shows_our_pids.add(key[0])
        own = [each for each in processes.values() if key in each.cards]
        if key[0] in self._shows_our_pids or not own:
            state.taken = max(used - sum(each.used or 0 for each in ours), 0)
            state.strangers = tuple(each for each in card.holders if each not in ours)
            state.has_stranger = bool(state.strangers) or not (own or card.holders or why_busy(card) is None)
        else:
            held = sum(each.held + state.context for each in own)
            state.taken = min(state.taken, used) if held == math.inf else max(used - int(held), 0)
            # Those that were there before the sweep's are known. Of the others, nobody can tell which is whose.
            known = tuple(each for each in card.holders if any(each.pid == old.pid for old in state.strangers))
            state.strangers = known or (card.holders if len(card.holders) > len(own) else ())
            state.has_stranger = bool(state.strangers)
        state.best_room = max(state.best_room, state.room)

    def saw_context(self, key: CardKey, pid: int, before: Card, after: Card) -> None:
        """From the readings on either side of a process's first check, after which its torch holds nothing."""
        size = next((each.used for each in after.holders if each.pid == pid), None)
        if size is None and not before.holders and len(after.holders) <= 1 and self.own_on(key) <= 1:
            size = (before.free or 0) - (after.free or 0)
        for state in self.cards.values() if size and size > 0 else ():
            if state.key == key or (state.measured_context is None and state.card.name == after.name):
                state.measured_context = size

    def colleagues(self, state: CardState) -> str | None:
        """Who keeps a card from being idle."""
        ours = {each.pid for each in state.card.holders} - {each.pid for each in state.strangers}
        if self._driver and self._driver[0] == state.key[0]:
            ours.add(self._driver[1])
        return why_busy(state.card, ours) if state.has_stranger else None

    def _is_ours(self, node_id: str, holder: Holder) -> bool:
        command = holder.command or ""
        return (
            not self._processes[node_id].keys().isdisjoint((holder.pid, *holder.parents))
            or command.startswith(_RAYGPUS)
            or (self.has_unchecked_workers and command.startswith(_RAYS))
        )
