"""A line for each change of a sweep's plan. Cards that change alike share one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from raygpu._core.capacity import CardKey, Request
from raygpu._core.events import Emit, Said, Warned
from raygpu._core.packing.budget import Offer
from raygpu._core.packing.occupancy import CardState, Occupancy
from raygpu._core.packing.packer import COMPUTE, HOST_MEMORY, MEMORY, Packer
from raygpu._core.packing.slots import Slot
from raygpu._devices.sizes import rough_size
from raygpu.errors import Finding, listed

_REPEAT_S = 60.0


class PackingLog:
    def __init__(self, packer: Packer, occupancy: Occupancy, emit: Emit) -> None:
        self._packer, self._occupancy, self._emit = packer, occupancy, emit
        self._plans: dict[tuple[Request, CardKey], int] = {}
        self._said_at: dict[tuple[str | None, int], float] = {}
        self._limits: set[str] = set()
        self._crowded: set[CardKey] = set()
        self._has_warned_of_wall_time = False

    def of_plans(self, offers: Mapping[Request, Offer], now: float) -> None:
        packer, changes = self._packer, defaultdict(list)
        for request, offer in offers.items() if packer.budget.learns else ():
            if (expected := packer.budget.sizes_of(request).expected) is None:
                continue
            for state in (each for each in offer.cards if packer.on_card[each.key] and each.room):
                fit, limit = state.room // packer.budget.reservation(Slot(None, request), state), packer.limit(state)
                count, earlier = min(fit, limit), self._plans.get((request, state.key))
                is_small_change = earlier and limit < fit and earlier / 3 < count < earlier * 3  # utilisation wavers
                if count == earlier or is_small_change or (state.key not in packer.limits and count == 1 < fit):
                    continue
                self._plans[request, state.key] = count
                if now >= self._said_at.get((state.card.name, count), -_REPEAT_S) + _REPEAT_S:
                    reason = "its memory holds no more" if fit <= limit else _on_utilization(state)
                    changes[count, expected].append((state, reason))
        for (count, expected), cards in changes.items():
            self._said_at.update({(state.card.name, count): now for state, _ in cards})
            state, reason = cards[0]
            self._say(
                f"{_trials(count)} at once on {_names(each for each, _ in cards)}, expecting {rough_size(expected)} "
                f"and {rough_size(state.context)} of context for each{'; ' * bool(reason)}{reason}."
            )
        for card, obstacle in packer.obstacles.items() if packer.budget.learns else ():
            if obstacle not in (MEMORY, COMPUTE, "GPU", *self._limits) and packer.on_card[card]:
                self._limits.add(obstacle)
                cause = "the node's own memory is" if obstacle == HOST_MEMORY else f"Ray's {obstacle}s are"
                self._say(f"no more trials on {self._occupancy.cards[card].host} for now, as {cause} used up.")

    def _say(self, text: str) -> None:
        self._emit(Said(f"packing: {text}"))

    def of_wall_time(self, users: Iterable[str]) -> None:
        if not self._has_warned_of_wall_time and (users := list(users)):
            self._has_warned_of_wall_time = True
            found = f"{listed(users)} go{'es' * (len(users) == 1)} by wall time, and packed trials slow each other."
            fix = 'go by "training_iteration" (time_attr, stop), or set gpus_per_worker=1.'
            self._emit(Warned((Finding("wall-time", found, fix),)))

    def of_strangers(self, before: Mapping[CardKey, str], now: Mapping[CardKey, str]) -> None:
        """Each has the reasons for the cards that are closed. A warning is for a card's first stranger outside Ray."""
        for card in before.keys() - now.keys():
            self._emit(Said(f"{self._occupancy.cards[card].name} takes trials again."))
        for card in now.keys() - before.keys():
            state = self._occupancy.cards[card]
            if self._packer.budget.idle_only or card in self._crowded or state.is_rays:
                self._emit(Said(f"{state.name} is {now[card]}. No new trial starts there until it is free again."))
                continue
            self._crowded.add(card)
            found = f"it is {now[card]}, which leaves {rough_size(state.room)}: too little for this sweep's trials."
            fix = "none is needed: trials keep off the card until it has room again. Or ask the holder to move."
            self._emit(Warned((Finding("low-memory", found, fix, state.host, state.card.id, model=state.card.name),)))


def _on_utilization(state: CardState) -> str:
    percent = max(state.utilizations, default=0)
    return f"each keeps the card {percent:.0f}% busy" if percent >= 1 else ""


def _trials(count: int) -> str:
    return "one trial" if count == 1 else f"up to {count} trials"


def _names(states: Iterable[CardState]) -> str:
    by_host = defaultdict(list)
    for each in states:
        by_host[each.key[0], each.host].append(each.card.id)
    return listed([f"GPU {listed(ids, 16)} on {host}" for (_, host), ids in by_host.items()], 4, "; ")
