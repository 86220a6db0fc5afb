"""Getting a placement group onto chosen cards, which Ray has no API for: steer, then verify.

Ray fixes a bundle's card when its group is made, and takes any free one. So the free parts of the wrong cards are
reserved as decoys, the real group is made beside them, and its cards are read back. Decoys last about a second.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raygpu._core import capacity
from raygpu._core.capacity import Node, Request
from raygpu._placement.lease import Lease, Term
from raygpu._placement.pool import OffLimits
from raygpu._ray import private
from raygpu._ray.mailbox import NODE_ID

_LOCK = 0.51  # of the head's marker resource, so that one holder excludes another
_LOCK_WAIT_S = 10.0
DECOY_WAIT_S = 1.0
GROUP_WAIT_S = 2.0
_READ_WAIT_S = 60.0  # for a node that is alive, and slow to start a worker
_SIGN_OF_LIFE_S = 1.5

Place = tuple[str, list[str]]
"""A node id, and Ray's ids for cards on it."""


def make_group(request: Request, avoided: frozenset[str], nodes: Sequence[Node], name: str = "") -> PlacementGroup:
    """Ask Ray for a group whose GPU bundles keep off the `avoided` nodes. The user's own selectors still apply."""
    bundles = [dict(bundle) for bundle in request.bundles]
    selectors = [dict(request.selector(index)) for index in range(len(bundles))]
    spans_nodes = sum(bool(node.resources.get("GPU")) for node in nodes) > 1 and len(bundles) > 1
    for bundle, selector in zip(bundles, selectors, strict=True):
        if spans_nodes and 0.5 < bundle.get("GPU", 0) < 1:
            bundle["GPU"] = 1  # Ray packs by a node's sum of shares, and never places what its cards cannot hold
        if request.card and bundle.get("GPU"):
            selector[NODE_ID] = request.card[0]
        elif avoided and bundle.get("GPU"):
            left = [node.id for node in nodes if node.id not in avoided and capacity.matches(selector, node.labels)]
            rule = f"in({','.join(left) or 'none'})" if NODE_ID in selector else f"!in({','.join(sorted(avoided))})"
            selector[NODE_ID] = rule
    labels: dict[str, Any] = {"bundle_label_selector": selectors} if any(selectors) else {}
    options = {**request.options, "name": request.options.get("name") or name}
    group: PlacementGroup = placement_group(bundles, request.strategy, **labels, **options)
    return group


def placed(groups: Sequence[PlacementGroup], timeout_s: float) -> list[PlacementGroup]:
    """The groups that Ray places in time. `PlacementGroup.wait` counts in whole seconds only."""
    futures = {group.ready(): group for group in groups}
    return [futures[each] for each in ray.wait(list(futures), num_returns=len(futures), timeout=timeout_s)[0]]


def free_nodes(nodes: Sequence[Node]) -> list[Node]:
    free = private.free_resources()
    return [replace(node, resources=free.get(node.id, {})) for node in nodes]


def steer(
    request: Request, count: int, off_limits: OffLimits, nodes: Sequence[Node], lease: Lease
) -> list[PlacementGroup]:
    """Up to `count` groups for a request, all on usable cards; none if those cards are busy."""
    groups: list[PlacementGroup] = []
    with contextlib.ExitStack() as unless_done:
        unless_done.callback(remove, groups)
        with lease.term() as term, lock(term), contextlib.ExitStack() as decoys:
            free = free_nodes(nodes)
            free_gpus = {node.id: node.resources.get("GPU", 0) for node in free}
            with contextlib.ExitStack() as usable:
                cards = lay_decoys(request, off_limits.cards, free_gpus, decoys, usable, term)
            rooms = {node_id: sum(each.values()) for node_id, each in cards.items()}
            avoided = off_limits.nodes | {node_id for node_id in off_limits.cards if not rooms.get(node_id)}
            room = sum(rooms.get(node_id, gpus) for node_id, gpus in free_gpus.items() if node_id not in avoided)
            spare = {**capacity.total(node.resources for node in free), "GPU": room}
            for _ in range(
                min(count, capacity.slots_on(Node("", "", spare), {**capacity.total(request.bundles), "GPU": 0}))
            ):
                if capacity.units(room) < capacity.units(request.gpus):
                    break
                room -= request.gpus
                groups.append(group := make_group(request, avoided, nodes, term.name()))
                if not placed([group], GROUP_WAIT_S) or not _is_allowed(group, off_limits):
                    remove_placement_group(groups.pop())
                    break
        if not term.has_lapsed:
            unless_done.pop_all()
    return groups


def remove(groups: list[PlacementGroup]) -> None:
    while groups:
        remove_placement_group(groups.pop())


def on_node(node_id: str, bundle: Mapping[str, float], name: str = "") -> PlacementGroup:
    group: PlacementGroup = placement_group([dict(bundle)], name=name, bundle_label_selector=[{NODE_ID: node_id}])
    return group


def reserve_free(wanted: Mapping[str, Collection[str]], held: contextlib.ExitStack) -> dict[str, list[str]]:
    """Hold those of the wanted cards that are wholly free. Both go by node id and Ray's ids."""
    free = private.free_resources()
    term = held.enter_context(held.enter_context(contextlib.closing(Lease())).term())
    groups = [
        on_node(node_id, {"GPU": 1}, term.name())
        for node_id in wanted
        if wanted[node_id]
        for _ in range(int(free.get(node_id, {}).get("GPU", 0)))
    ]
    reserved = defaultdict(list)
    try:
        for group in placed(groups, GROUP_WAIT_S) if groups else ():
            for node_id, (ray_id,) in filter(None, read_places([(group, 0)])):  # in turn: one worker reads them all
                if ray_id in wanted[node_id]:
                    reserved[node_id].append(ray_id)
                    groups.remove(group)
                    held.callback(remove_placement_group, group)
    finally:
        remove(groups)
    return reserved


def read_places(bundles: Sequence[tuple[PlacementGroup, int]]) -> list[Place | None]:
    """Where these bundles are; None for one whose node does not answer. No CUDA call is made."""
    futures = [
        _reader()
        .options(
            num_gpus=group.bundle_specs[index]["GPU"],
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        )
        .remote()
        for group, index in bundles
    ]
    awaited, deadline = dict(zip(futures, bundles, strict=True)), time.monotonic() + _READ_WAIT_S
    while awaited and time.monotonic() < deadline:
        late = ray.wait(list(awaited), num_returns=len(awaited), timeout=_SIGN_OF_LIFE_S)[1]
        awaited = {future: awaited[future] for future in late if _is_alive(*awaited[future])}
    return list(map(_place, futures))


def _is_alive(group: PlacementGroup, index: int) -> bool:
    """Ray takes many seconds to notice that a node has died. A living one takes a tiny group at once."""
    entry = ray.util.placement_group_table(group)
    if entry["state"] != "CREATED":
        return False
    probe = on_node(entry["bundles_to_node_id"][index], {"memory": 1})
    try:
        return bool(placed([probe], _SIGN_OF_LIFE_S))
    finally:
        remove_placement_group(probe)


def _place(future: Any) -> Place | None:
    try:
        place: Place = ray.get(future, timeout=0)
    except ray.exceptions.RayError:
        ray.cancel(future)
        return None
    return place


@functools.cache
def _reader() -> Any:
    def raygpu_read_ids() -> Any:  # local, so that the worker needs no raygpu
        return ray.get_runtime_context().get_node_id(), [str(each) for each in ray.get_gpu_ids()]

    return ray.remote(num_cpus=0, max_calls=0)(raygpu_read_ids)  # by default a GPU task costs a process


@contextlib.contextmanager
def lock(term: Term) -> Iterator[None]:
    """Take turns with other jobs, whose decoys would spoil ours. A stalled holder is not waited for: we verify."""
    group = placement_group([{private.HEAD_RESOURCE: _LOCK}], name=term.name())
    try:
        placed([group], _LOCK_WAIT_S)
        yield
    finally:
        remove_placement_group(group)


def decoy_sizes(request: Request) -> list[float]:
    """Halving sizes, down to the smallest share asked for, fill any part-used card with a few decoys."""
    smallest = min(min(bundle["GPU"], 1) for bundle in request.bundles if bundle.get("GPU"))
    sizes = [math.floor(10_000 / 2**step) / 10_000 for step in range(14)]
    return [*(size for size in sizes if size > smallest), smallest]


def lay_decoys(
    request: Request,
    wrong: Mapping[str, Collection[str]],
    free: Mapping[str, float],
    decoys: contextlib.ExitStack,
    usable: contextlib.ExitStack,
    term: Term,
) -> dict[str, dict[str, float]]:
    """Reserve what is free of the `wrong` cards. Returns what is free of the others, by node id and Ray's id.

    Those are reserved too, in `usable`, so that smaller decoys go elsewhere.
    """
    left = {node_id: capacity.units(free.get(node_id, 0)) for node_id in wrong}
    rooms: dict[str, dict[str, float]] = {node_id: defaultdict(float) for node_id in left}
    for size in decoy_sizes(request):
        # One round takes one decoy a node, so a node needs only one worker to read them all.
        nodes = list(left)
        while nodes := [each for each in nodes if left.get(each, 0) >= capacity.units(size)]:
            groups = {on_node(each, {"GPU": size}, term.name()): each for each in nodes}
            try:
                ready = placed(list(groups), DECOY_WAIT_S)
                nodes = [groups[group] for group in ready]
                for group, place in zip(ready, read_places([(group, 0) for group in ready]), strict=True):
                    node_id = groups[group]
                    if place is None:  # the other nodes go on without this one
                        del left[node_id], rooms[node_id]
                        continue
                    left[node_id] -= capacity.units(size)
                    is_wrong = place[1][0] in wrong[node_id]
                    (decoys if is_wrong else usable).callback(remove_placement_group, group)
                    del groups[group]
                    rooms[node_id][place[1][0]] += 0 if is_wrong else size
            finally:
                remove(list(groups))
    return rooms


def _is_allowed(group: PlacementGroup, off_limits: OffLimits) -> bool:
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    for index, bundle in enumerate(group.bundle_specs):
        if bundle.get("GPU") and nodes[index] in off_limits.cards:
            (place,) = read_places([(group, index)])
            if place is None or off_limits.cards[nodes[index]].intersection(place[1]):
                return False
    return True
