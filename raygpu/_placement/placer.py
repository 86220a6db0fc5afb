"""A run's placement groups, kept on the pool's usable cards. No call here waits for a busy card.

With nothing to steer around, these are plain groups that wait in Ray's own queue, where an autoscaler sees them.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from raygpu._core import capacity
from raygpu._core.capacity import Node, Request
from raygpu._core.policy import CardKey
from raygpu._placement import onto_cards, steering
from raygpu._placement.lease import Lease
from raygpu._placement.pool import OffLimits, Pool
from raygpu._placement.signals import Signals, others_wait

_REFRESH_S = 2.0
_LOOK_S = 0.25
_BLIND_RETRY_S = 5.0
_LINGER_S = 2.0  # a steered group waits this long for the next trial, as steering anew costs more
_YIELD_S = 3.0
_BLOCKED_S = 1.0  # Ray's figures lag, so one failure does not show that other work holds a card

_Steered = dict[Request, list[PlacementGroup]]


@dataclass(eq=False)
class _Group:
    group: PlacementGroup
    request: Request
    off_limits: OffLimits | None
    steered: bool = False
    future: Any = None
    since: float = field(default_factory=time.monotonic)


class Placer:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._wanted: Counter[Request] = Counter()
        self._pending: dict[Request, list[_Group]] = defaultdict(list)
        self._ready: dict[Request, list[_Group]] = defaultdict(list)
        self._lent: dict[Any, _Group] = {}
        self._resting: list[_Group] = []
        self._thread = ThreadPoolExecutor(1, "raygpu-steering")
        self._lease = Lease()
        self._expected: Counter[Request] = Counter()
        self._busy: dict[Request, float] = {}
        """Since when steering has found no room for a request."""
        self._steering: tuple[dict[Request, OffLimits | None], Future[_Steered]] | None = None
        self._failed: dict[Request, tuple[float, object]] = {}
        self._refreshed = time.monotonic()
        self._next_look = 0.0
        self._signals = Signals(pool, self._missing)

    @property
    def in_use(self) -> bool:
        """A group that is about to be taken counts too."""
        return bool(self._lent or self._resting) or any(self._ready[each] for each in self._wanted)

    @property
    def is_steering(self) -> bool:
        return self._steering is not None

    def unmet(self) -> list[Request]:
        """Whichever card they name."""
        unmet = (replace(each, card=None) if each.card else each for each in self._unready())
        return list(dict.fromkeys([*unmet, *self._expected]))

    def _unready(self) -> list[Request]:
        return [request for request, count in self._wanted.items() if count > len(self._ready[request])]

    def futures(self) -> list[Any]:
        """Futures that resolve when a pending group is placed."""
        return [each.future for groups in self._pending.values() for each in groups]

    def ask(self, request: Request, *, poll: bool = True) -> None:
        self._wanted[request] += 1
        if poll:
            self.poll()

    def expect(self, requests: Counter[Request]) -> None:
        self._expected = requests

    def is_blocked(self, request: Request) -> bool:
        is_late = time.monotonic() - self._busy.get(request, math.inf) > _BLOCKED_S
        return is_late and not self._ready[request] and not (self._steering and request in self._steering[0])

    def withdraw(self, request: Request) -> None:
        self._wanted -= Counter([request])
        if request.card and not self._wanted[request]:
            self._busy.pop(request, None)

    def is_ready(self, request: Request) -> bool:
        return bool(self._ready[request]) and self._is_current(self._ready[request][0])

    def is_coming(self, request: Request) -> bool:
        return self.is_ready(request) or self.is_steering or request not in self._busy

    def take(self, request: Request) -> PlacementGroup:
        self.withdraw(request)
        taken = self._ready[request].pop(0)
        self._lent[taken.group.id] = taken
        return taken.group

    def hand_over(self, request: Request) -> PlacementGroup:
        return self._lent.pop(self.take(request).id).group

    def give_back(self, group: PlacementGroup, *, rest_s: float = 0, reuse: bool = False) -> None:
        """`rest_s` keeps a card that has just failed from the next worker for a while."""
        held = self._lent.pop(group.id, None)
        if held is None:
            return
        if rest_s:
            self._resting.append(replace(held, since=time.monotonic() + rest_s))
        elif not (reuse and held.steered and self._is_current(held)):
            remove_placement_group(group)
        elif others_wait():
            remove_placement_group(group)
            self._next_look = time.monotonic() + _YIELD_S
        else:
            self._ready[held.request].append(replace(held, since=time.monotonic()))

    def poll(self) -> None:
        """Move every request on as far as it goes at once."""
        now = time.monotonic()
        for each in [each for each in self._resting if each.since <= now]:
            self._resting.remove(each)
            self._lent[each.group.id] = each
            self.give_back(each.group, reuse=True)
        minds_nodes = self._wanted or self._expected or any(each.request.card for each in self._lent.values())
        if minds_nodes and now - self._refreshed > _REFRESH_S:
            self._pool.refresh()
            self._refreshed = time.monotonic()
        self._signals.update()
        self._collect()
        self._drop_unlent(lambda each: not self._is_current(each))
        for request in {**self._ready, **self._pending, **self._wanted}:
            self._balance(request, now)
        self._steer_next(now)

    def close(self, *, keep_lent: bool = False) -> None:
        self._wanted.clear()
        self._expected.clear()
        self._thread.shutdown()
        self._lease.close()
        try:
            self._collect()
        finally:
            self._signals.withdraw()
            self._drop_unlent(lambda each: True)
            for each in (*(() if keep_lent else self._lent.values()), *self._resting):
                remove_placement_group(each.group)
            self._lent.clear()
            self._resting.clear()

    def needs_steering(self, request: Request) -> bool:
        """A group in Ray's own queue would draw its warnings, if strangers have every card for now."""
        if not request.gpus or request.card:
            return bool(request.gpus)
        return bool(self._pool.off_limits(request, for_now=True).cards or self._pool.kept_off)

    def _off_limits(self, request: Request) -> OffLimits | None:
        """None for a request that names its card. Whoever asks for one sees to it that the card may be used."""
        return None if request.card else self._pool.off_limits(request, for_now=bool(request.gpus))

    def _is_current(self, group: _Group) -> bool:
        """Whether no card has been ruled out, or in, since the group was asked for."""
        return group.off_limits == self._off_limits(group.request)

    def _collect(self) -> None:
        futures = self.futures()
        placed = set(ray.wait(futures, num_returns=len(futures), timeout=0)[0]) if futures else set()
        if placed and self._pool.surveying:
            self._pool.refresh()  # the group may be on a node that has just joined, whose cards are yet unknown
        for request, groups in self._pending.items() if placed else ():
            self._ready[request] += [each for each in groups if each.future in placed]
            groups[:] = [each for each in groups if each.future not in placed]
        if self._steering and self._steering[1].done():
            (asked, future), self._steering = self._steering, None
            self._next_look = max(self._next_look, time.monotonic() + _LOOK_S * any(each.card for each in asked))
            for request, new in future.result().items():
                self._ready[request] += [_Group(group, request, asked[request], steered=True) for group in new]
                if new:
                    self._signals.withdraw(keep_demand=bool(request.card))
                    self._busy.pop(request, None)
                    del self._failed[request]
                elif self._wanted[request]:
                    self._found_no_room(request)

    def _balance(self, request: Request, now: float) -> None:
        pending, ready = self._pending[request], self._ready[request]
        missing = self._wanted[request] - len(pending) - len(ready)
        for _ in range(0 if self.needs_steering(request) else missing):
            off_limits = self._pool.off_limits(request, for_now=bool(request.gpus))
            group = steering.make_group(request, off_limits.nodes, self._pool.nodes(request))
            pending.append(_Group(group, request, off_limits, future=group.ready()))
        for _ in range(-missing):
            if pending:
                remove_placement_group(pending.pop().group)
            elif not ready[0].steered or now - ready[0].since > _LINGER_S or self._is_in_the_way(request):
                remove_placement_group(ready.pop(0).group)

    def _is_in_the_way(self, request: Request) -> bool:
        """A spare group on one card holds CPUs that a trial for another may need."""
        return bool(request.card) and any(each.card for each in self._unready())

    def _missing(self, request: Request) -> int:
        return max(self._wanted[request] - len(self._ready[request]), 0) + self._expected[request]

    def _steer_next(self, now: float) -> None:
        if self._steering or now < self._next_look:
            return
        unmet = [request for request in self._unready() if self.needs_steering(request)]
        for request in self._expected:
            self._signals.show_demand(request)
        if not unmet:
            return self._signals.withdraw(keep_demand=bool(self._expected))
        self._next_look = now + _LOOK_S
        own = [*self._lent.values(), *self._resting, *(each for groups in self._ready.values() for each in groups)]
        free = steering.free_nodes(self._pool.all_nodes())
        # Decoys disturb the neighbours, so try again only when something has changed, or after a good while.
        picture = [(node.resources.get("GPU"), node.resources.get("CPU")) for node in free]
        rounded = [replace(n, resources={**n.resources, "GPU": math.ceil(n.resources.get("GPU", 0))}) for n in free]
        due = []
        for request in sorted(unmet, key=lambda each: self._failed.get(each, (0.0,))[0]):
            tried, seen = self._failed.get(request, (0.0, None))
            if (seen != picture or now - tried >= _BLIND_RETRY_S) and self._may_fit(request, own, rounded):
                due.append(request)
            else:
                self._found_no_room(request)
        if due:
            due = [each for each in due if each.card] if due[0].card else due[:1]
            self._failed |= dict.fromkeys(due, (now, picture))
            self._steering = {each: self._off_limits(each) for each in due}, self._start_steering(due, own)

    def _may_fit(self, request: Request, own: Sequence[_Group], free: Sequence[Node]) -> bool:
        if request.card:
            return any(node.id == request.card[0] and node.resources["GPU"] for node in free) and not capacity.misfit(
                request, free
            )
        off_limits = self._off_limits(request)
        # A group with other limits may be on cards that do not count for this request.
        held = [bundle for each in own if each.off_limits == off_limits for bundle in each.request.bundles]
        nodes = self._pool.nodes(request, self._pool.kept_off)
        return not (capacity.misfit(Request([*held, *request.bundles]), nodes) or capacity.misfit(request, free))

    def _start_steering(self, requests: Sequence[Request], own: Sequence[_Group]) -> Future[_Steered]:
        counts, first = {each: self._wanted[each] - len(self._ready[each]) for each in requests}, requests[0]
        if (off_limits := self._off_limits(first)) is not None:
            nodes = self._pool.nodes(first)
            return self._thread.submit(
                lambda: {first: steering.steer(first, counts[first], off_limits, nodes, self._lease)}
            )
        shares: dict[CardKey, float] = defaultdict(float)
        for each in own:
            if each.request.card:
                shares[each.request.card] += each.request.gpus
        return self._thread.submit(onto_cards.steer, counts, shares, self._pool.all_nodes(), self._lease)

    def _found_no_room(self, request: Request) -> None:
        self._busy.setdefault(request, time.monotonic())
        if not self.in_use:
            self._signals.show_waiting()
        if not request.card:
            self._signals.show_demand(request)

    def _drop_unlent(self, must_go: Callable[[_Group], bool]) -> None:
        for groups in (*self._pending.values(), *self._ready.values()):
            for each in list(filter(must_go, groups)):
                groups.remove(each)
                remove_placement_group(each.group)
