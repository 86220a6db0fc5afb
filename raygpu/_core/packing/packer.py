"""The queue of trials that share cards: where the next one goes, and what each may take there."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from raygpu._core import capacity
from raygpu._core.capacity import Node, Request
from raygpu._core.events import Load, Shortfall
from raygpu._core.packing.occupancy import CardState, Occupancy
from raygpu._core.packing.pace import Pace, Span
from raygpu._core.packing.sizes import Sizes
from raygpu._core.packing.slots import Grant, Slot
from raygpu._core.policy import CardKey
from raygpu._devices.sizes import CONTEXT_ALLOWANCE, MIB

_HEADROOM, _LEAST_HEADROOM = 1.25, 64 * MIB
_SAME_SIZE = 0.95
_PASS_OVER_S = 2.0

MEMORY, PACE, HOST_MEMORY = "memory", "pace", "host memory"
"""What can keep a trial off a card, beside the names of Ray's resources."""


@dataclass(frozen=True)
class Offer:
    """The cards that a request may use, and the cluster's nodes."""

    cards: Sequence[CardState]
    nodes: Mapping[str, Node]

    @property
    def most_room(self) -> int:
        return max((each.best_room for each in self.cards), default=0)


class Packer:
    def __init__(self, occupancy: Occupancy, *, is_auto: bool, given: int | None, idle_only: bool = False) -> None:
        """`given` is gpu_memory."""
        self._occupancy, self._is_auto, self._given, self.idle_only = occupancy, is_auto, given, idle_only
        self.learns = is_auto and given is None
        self.sizes: dict[str | None, Sizes] = defaultdict(Sizes)
        """By the model of card that trials ask for."""
        self.grants: dict[Hashable, Grant] = {}
        self.first_limits: dict[str | None, int] = {}
        """By the name of a card, from the run that this one was restored from."""
        self.paces: dict[CardKey, Pace] = {}
        self.host_room: dict[str, int] = {}
        """By node id, the bytes of its own memory that more trials may take."""
        self.obstacles: dict[CardKey, str] = {}
        """What kept the last waiting trial off each card."""
        self.on_card: dict[CardKey, list[Slot]] = defaultdict(list)
        self._queues: dict[Request, dict[Slot, None]] = defaultdict(dict)
        self._first: dict[Slot, None] = {}
        """Waiting trials that have a grant. Smaller ones would otherwise take each bit of room as it came free."""
        self._awaited: set[CardKey] = set()
        self._held: dict[str | None, Counter[str]] = defaultdict(Counter)
        """Ray's resources, in its units, by node id and under None for the whole cluster."""
        self._passed_over: dict[CardKey, float] = {}
        self._vacated: dict[CardKey, float] = {}

    # The queue.

    def add(self, slot: Slot, *, at_front: bool = False) -> None:
        if slot.unit in self.grants:
            self._first[slot] = None
        elif at_front:
            self._queues[slot.request] = {slot: None, **self._queues[slot.request]}
        else:
            self._queues[slot.request][slot] = None

    def remove(self, slot: Slot, now: float) -> None:
        self._first.pop(slot, None)
        self._queues[slot.request].pop(slot, None)
        if slot.card:
            self.on_card[slot.card].remove(slot)
            self._vacated[slot.card] = now
            self._book(slot.request, slot.card[0], -1)
            slot.card = None

    def pass_over(self, card: CardKey, now: float) -> None:
        """Other work holds the card in Ray, or its node's CPUs."""
        self._passed_over[card] = now + _PASS_OVER_S

    def waiting(self) -> Counter[Request]:
        return Counter({each: len(queue) for each, queue in self._queues.items()}) + Counter(
            slot.request for slot in self._first
        )

    def place(self, offer_for: Callable[[Request], Offer], now: float) -> list[Slot]:
        """Give a card to each waiting trial for which there is one."""
        placed, kept = [], []
        self._awaited, self.obstacles = set(), {}
        for slot in list(self._first):
            if self._put(slot, offer := offer_for(slot.request), now):
                placed.append(slot)
            elif card := self._card_to_await(slot, offer, now):
                self._awaited.add(card)
                self._book(slot.request, card[0], 1)
                kept.append((slot.request, card[0]))
        for request, queue in self._queues.items():
            while queue and self._put(slot := next(iter(queue)), offer_for(request), now):
                placed.append(slot)
        for request, node_id in kept:
            self._book(request, node_id, -1)
        return placed

    def may_renew(self, slot: Slot, unit: Hashable, offer: Offer) -> bool:
        """Whether a finished trial's process may go on to another trial where it is."""
        assert slot.card
        state, awaited = self._occupancy.cards[slot.card], {node_id for node_id, _ in self._awaited}
        if unit in self.grants or slot.card[0] in awaited or state not in offer.cards:
            return False
        others = [each for each in self.on_card[slot.card] if each is not slot]
        return not self._on_the_card(Slot(unit, slot.request, slot.given_cap), state, others, offer)

    def renew(self, slot: Slot, unit: Hashable) -> None:
        assert slot.card
        slot.begin(unit)
        slot.promised = self.reservation(slot, self._occupancy.cards[slot.card])

    def _put(self, slot: Slot, offer: Offer, now: float) -> bool:
        """The card with the fewest trials gets it. Of equals, one that has just been left may still have its group."""
        cards = [each for each in offer.cards if self._passed_over.get(each.key, 0) <= now]
        cards = [each for each in cards if each.key not in self._awaited]
        for state in sorted(cards, key=lambda s: (self._crowd(s.key), -self._vacated.get(s.key, 0))):
            slots = self.on_card[state.key]
            obstacle = self._in_ray(slot, state, offer) or self._on_the_card(slot, state, slots, offer)
            if obstacle := obstacle or self._on_the_host(slot, state):
                self.obstacles[state.key] = obstacle
                continue
            self.remove(slot, now)
            slot.card = state.key
            slot.promised = self.reservation(slot, state)
            slots.append(slot)
            self._book(slot.request, state.key[0], 1)
            return True
        return False

    def _crowd(self, card: CardKey) -> tuple[int, bool]:
        return len(self.on_card[card]), self._occupancy.cards[card].has_stranger

    def _card_to_await(self, slot: Slot, offer: Offer, now: float) -> CardKey | None:
        """Of the cards that would hold it if the sweep's other trials were gone, the one with the fewest."""
        states = [each for each in offer.cards if each.key not in self._awaited]
        cards = [each.key for each in states if not self._on_the_card(slot, each, (), offer)]
        return min(cards, key=lambda each: (self._passed_over.get(each, 0) > now, self._crowd(each)), default=None)

    # What keeps a trial off a card.

    def _book(self, request: Request, node_id: str, count: int) -> None:
        for where, amounts in _needs(request, node_id):
            self._held[where].update({name: count * units for name, units in amounts.items()})

    def _in_ray(self, slot: Slot, state: CardState, offer: Offer) -> str | None:
        shares = (each.request.gpus for each in (slot, *self.on_card[state.key]))
        if sum(map(capacity.units, shares)) > capacity.units(1):
            return "GPU"
        for where, amounts in _needs(slot.request, state.key[0]):
            nodes = [offer.nodes[where]] if where else offer.nodes.values()
            for name, units in amounts.items():
                if self._held[where][name] + units > sum(capacity.units(n.resources.get(name, 0)) for n in nodes):
                    return name
        return None

    def _on_the_card(self, slot: Slot, state: CardState, others: Sequence[Slot], offer: Offer) -> str | None:
        if self.why_closed(state, slot.request, offer, [slot.unit]):
            return MEMORY
        if not others:
            return MEMORY if self._is_auto and state.card.total and self._is_too_small(slot, state, offer) else None
        expected = self.sizes[slot.request.accelerator_type].expected
        if self._is_auto and (state.card.total or self.learns):
            if sum(self.reservation(each, state) for each in (slot, *others)) > state.room or not state.room:
                return MEMORY
        elif state.has_stranger and expected and (len(others) + 1) * (expected + state.context) > state.room:
            return MEMORY
        return PACE if self.learns and len(others) >= self.pace(state).limit else None

    def _is_too_small(self, slot: Slot, state: CardState, offer: Offer) -> bool:
        """A card that is smaller than the rest still gets new trials, as long as most trials fit."""
        typical = self.sizes[slot.request.accelerator_type].typical
        needed, wanted = (each + state.context for each in self.grants.get(slot.unit, Grant(typical, typical)))
        most_now = max((each.room for each in offer.cards if not self._colleagues(each)), default=0)
        return state.best_room < min(needed, offer.most_room * _SAME_SIZE) or state.room < min(
            wanted, most_now * _SAME_SIZE
        )

    def _colleagues(self, state: CardState) -> str | None:
        return self._occupancy.colleagues(state) if self.idle_only else None

    def _on_the_host(self, slot: Slot, state: CardState) -> str | None:
        """Each card gets one trial, as it would without packing."""
        node_id, size = state.key[0], self.sizes[slot.request.accelerator_type].host_memory
        if not (self._is_auto and self.on_card[state.key]):
            return None
        if node_id not in self.host_room:
            return MEMORY if self.learns else None
        slots = [each for card, slots in self.on_card.items() if card[0] == node_id for each in slots]
        to_come = sum(size - (each.load.host_memory if each.load else 0) for each in slots if not each.is_measured)
        return HOST_MEMORY if to_come + size * _HEADROOM > self.host_room[node_id] else None

    def why_closed(self, state: CardState, request: Request, offer: Offer, units: Iterable[Hashable]) -> str | None:
        """Why a stranger keeps new trials, or one of these `units`, off a card."""
        if not state.has_stranger:
            return None
        if reason := self._colleagues(state):
            return reason
        # With no better card to go to, one is closed only if it would hold none of the trials that have been seen.
        seen = self.sizes[request.accelerator_type]
        has_better = any(each.room >= (seen.expected or 0) + each.context for each in offer.cards)
        sizes = [(seen.expected or 0) if has_better else seen.smallest, self._given or 0]
        sizes += [self.grants[each].needed for each in units if each in self.grants]
        # A stranger is waited for only if the sweep has seen the room that it needs, on this card or another.
        most = min(offer.most_room, state.card.total or 0)
        is_short = any(state.room < size + state.context <= most for size in sizes)
        return f"held by {state.held_by}" if is_short else None

    # Memory.

    def reservation(self, slot: Slot, state: CardState) -> int:
        """The bytes that are kept for a trial, with its context. They are never more than the card's room."""
        sizes, grant = self.sizes[slot.request.accelerator_type], self.grants.get(slot.unit)
        expected = sizes.expected
        if grant:
            size = max(grant.wanted, _padded(max(slot.size, expected or 0)) if self.learns else 0)
        elif slot.given_cap is not None and self._given:
            is_outgrown = expected is not None and expected > slot.given_cap
            size = _padded(expected or 0) if is_outgrown else self._given
        elif expected is None:
            return state.room
        elif slot.steady_size is None:
            size = _padded(max(expected, slot.size))
        else:
            size = _padded(max(min(expected, int(slot.steady_size * sizes.growth)), slot.size))
        least = 0 if slot.given_cap is None else slot.given_cap + CONTEXT_ALLOWANCE
        return min(max(size + self._context(state), least), state.room)

    def _context(self, state: CardState) -> int:
        """A share that comes from gpu_memory was worked out with the allowance."""
        return state.context if self.learns else max(state.context, CONTEXT_ALLOWANCE)

    def cap(self, slot: Slot) -> int | None:
        """What torch may take. A measured trial may grow into all that is not kept for its neighbours."""
        assert slot.card
        state = self._occupancy.cards[slot.card]
        if not (self._is_auto and state.card.total and (self.learns or slot.given_cap)):
            return slot.given_cap
        own = self.reservation(slot, state)
        if not self.learns:
            is_whole = own >= state.room and slot.unit in self.grants
            return None if is_whole else max(own - self._context(state), self._given or 0)
        slots, slot.promised = self.on_card[slot.card], min(slot.promised, own)
        spare = state.room - sum(self.reservation(each, state) for each in slots)
        if spare > 0 and any(each.unit in self.grants for each in slots):  # two that grew at once would take its room
            spare //= len(slots)
        allowed = max(own + spare, slot.promised, slot.size + state.context)
        return allowed - state.context - slot.outside_torch if len(slots) > 1 else None

    def grant(
        self, unit: Hashable, state: CardState, lack: Shortfall, offer: Offer, slot: Slot | None, *, is_last: bool
    ) -> Grant | None:
        """More room for a trial that has run out, or None if no card could give it more than it had.

        `slot` is given if the trial was packed.
        """
        needed, most = lack.held + lack.asked + (slot.outside_torch if slot else 0), offer.most_room - state.context
        earlier = self.grants.get(unit, Grant(0, 0))
        is_strangers = state.has_stranger and state.room < offer.most_room
        if slot:
            had_neighbours = earlier.wanted < most and (lack.was_capped or self._occupancy.own_on(state.key) > 1)
            can_help = is_strangers or had_neighbours or state.best_room < offer.most_room * _SAME_SIZE
        else:
            can_help = is_strangers and lack.asked <= (state.card.free or 0) + offer.most_room - state.room
        if not can_help or needed > most:
            return None
        # An error that does not say what was asked for gives nothing to go by.
        return Grant(needed, most if is_last or not lack.asked else min(2 * max(needed, earlier.wanted), most))

    # Learning.

    def pace(self, state: CardState) -> Pace:
        if state.key not in self.paces:
            self.paces[state.key] = Pace(self.first_limits.get(state.card.name, 1))
        return self.paces[state.key]

    def measure(self, slot: Slot, load: Load, now: float) -> None:
        assert slot.card
        state, last = self._occupancy.cards[slot.card], slot.load if slot.is_at_work else None
        slot.measure(load, state.context)
        sizes = self.sizes[slot.request.accelerator_type]
        if slot.is_measured or (sizes.expected is not None and slot.size > sizes.expected):
            self._note(slot)
        if last and self.learns and load.time > last.time:
            steps = max(load.allocations - last.allocations, 0), max(load.reports - last.reports, 0)
            at_once = sum(each.is_at_work for each in self.on_card[slot.card])
            self.pace(state).add(Span(slot.unit, now, load.time - last.time, at_once, steps))

    def finished(self, slot: Slot, unit: Hashable, peak: int) -> None:
        """A trial's work has ended, and not with an error. Its slot may have gone on to the next already."""
        assert slot.card
        if slot.unit == unit:
            slot.size = max(slot.size, peak + slot.outside_torch)
            self._note(slot)
            slot.begin(unit)
        else:
            self.sizes[slot.request.accelerator_type].note(unit, peak + slot.outside_torch)
        self.pace(self._occupancy.cards[slot.card]).finished += 1

    def _note(self, slot: Slot) -> None:
        growth = slot.size / slot.steady_size if slot.steady_size else 1
        on_host = slot.load.host_memory if slot.load else 0
        self.sizes[slot.request.accelerator_type].note(slot.unit, slot.size, growth=growth, on_host=on_host)

    def adjust(self, now: float) -> dict[CardKey, str]:
        """Raise or lower each card's limit, as of the last `place`. Returns the reasons for those that changed."""
        reasons = {}
        for card, slots in self.on_card.items() if self.learns else ():
            state, measured = self._occupancy.cards[card], sum(each.is_measured for each in slots)
            percent, is_wanted = max(state.percents, default=None), self.obstacles.get(card) == PACE
            if (reason := self.pace(state).update(now, measured, percent, is_wanted=is_wanted)) is not None:
                reasons[card] = reason
        return reasons


def _padded(size: int) -> int:
    return int(size * _HEADROOM) + _LEAST_HEADROOM


def _needs(request: Request, node_id: str) -> list[tuple[str | None, dict[str, int]]]:
    """What a request takes of its card's node, and of the cluster. Its other bundles may be on any node."""
    on_node = capacity.total(each for each in request.bundles if each.get("GPU"))
    return [
        (where, {name: capacity.units(amount) for name, amount in amounts.items() if name != "GPU"})
        for where, amounts in ((node_id, on_node), (None, capacity.total(request.bundles)))
    ]
