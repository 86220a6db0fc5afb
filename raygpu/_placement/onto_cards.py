"""Steering groups that are each for one named card, as a sweep's packer asks for.

Decoys take all that is free on a node. Then one card at a time is uncovered, and gets its groups.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from ray.util.placement_group import PlacementGroup, remove_placement_group

from raygpu._core import capacity
from raygpu._core.capacity import Node, Request
from raygpu._core.policy import CardKey
from raygpu._placement import steering
from raygpu._placement.lease import Lease, Term

_MOST_THREADS = 16


def steer(
    orders: Mapping[Request, int], own: Mapping[CardKey, float], nodes: Sequence[Node], lease: Lease
) -> dict[Request, list[PlacementGroup]]:
    """Up to so many groups for each request. `own` is the share of each card that this run holds already."""
    groups: dict[Request, list[PlacementGroup]] = {request: [] for request in orders}
    by_node: dict[str, dict[Request, int]] = defaultdict(dict)
    for request, count in orders.items():
        assert request.card
        by_node[request.card[0]][request] = count
    with contextlib.ExitStack() as unless_done:
        for each in groups.values():
            unless_done.callback(steering.remove, each)
        with lease.term() as term, steering.lock(term), ThreadPoolExecutor(_MOST_THREADS) as threads:
            free = {node.id: node.resources for node in steering.free_nodes(nodes)}

            def on_node(node: Node) -> None:
                rests = [1 - share for (node_id, _), share in own.items() if node_id == node.id]
                with contextlib.closing(_Node(node, nodes, term)) as covered:
                    covered.cover(by_node[node.id], free[node.id].get("GPU", 0), rests)
                    covered.fill(by_node[node.id], groups)

            list(threads.map(on_node, [node for node in nodes if node.id in by_node]))
        if not term.has_lapsed:
            unless_done.pop_all()
    return groups


class _Node:
    def __init__(self, node: Node, nodes: Sequence[Node], term: Term) -> None:
        self._id, self._nodes, self._term = node.id, nodes, term
        self._has_one_card = node.resources.get("GPU") == 1
        self._decoys: dict[str, list[PlacementGroup]] = defaultdict(list)

    def cover(self, orders: Mapping[Request, int], free: float, rests: Sequence[float]) -> None:
        """Ray puts a share where it leaves the least over. So a decoy as large as a card's rest lands on that card."""
        if self._has_one_card:
            return
        smallest = min(orders, key=lambda each: each.gpus)
        left = round(free - sum(rests), 4)
        while left >= 0.99 and self._lay(1):
            left -= 1
        left += sum(rest for rest in sorted(rests, reverse=True) if rest >= smallest.gpus and not self._lay(rest))
        for size in steering.decoy_sizes(smallest)[1:]:  # for what is left of cards that other jobs share
            while round(left, 4) >= size and self._lay(size):
                left -= size

    def _lay(self, size: float) -> bool:
        group = steering.on_node(self._id, {"GPU": round(size, 4)}, self._term.name())
        self._decoys[""].append(group)
        place = steering.placed([group], steering.DECOY_WAIT_S) and steering.read_places([(group, 0)])[0]
        self._decoys[""].pop()
        if place:
            self._decoys[place[1][0]].append(group)
        else:
            remove_placement_group(group)
        return bool(place)

    def fill(self, orders: Mapping[Request, int], groups: Mapping[Request, list[PlacementGroup]]) -> None:
        for position, (request, count) in enumerate(orders.items(), 1):
            assert request.card
            decoys = self._decoys[request.card[1]]
            room = 1 if self._has_one_card else sum(each.bundle_specs[0]["GPU"] for each in decoys)
            steering.remove(decoys)
            for _ in range(min(count, capacity.units(room) // capacity.units(request.gpus))):
                if not self._add_group(request, groups[request]):
                    break
                room -= request.gpus
            if position < len(orders) and capacity.units(room) and not self._has_one_card:
                self._lay(room)

    def _add_group(self, request: Request, groups: list[PlacementGroup]) -> bool:
        assert request.card
        groups.append(group := steering.make_group(request, frozenset(), self._nodes, self._term.name()))
        index = next(index for index, bundle in enumerate(group.bundle_specs) if bundle.get("GPU"))
        if steering.placed([group], steering.GROUP_WAIT_S) and (
            self._has_one_card or steering.read_places([(group, index)]) == [(self._id, [request.card[1]])]
        ):
            return True
        remove_placement_group(groups.pop())
        return False

    def close(self) -> None:
        for decoys in self._decoys.values():
            steering.remove(decoys)
