"""Getting a placement group onto chosen cards, which Ray has no API for: steer, then verify.

Ray fixes a bundle's card when its group is made, and takes any free one. So the free parts of the wrong cards are
reserved as decoys, the real group is made beside them, and its cards are read back. Decoys last about a second.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raygpu._check.mailbox import NODE_ID
from raygpu._cluster import fit, private
from raygpu._cluster.fit import Node, Request
from raygpu._cluster.pool import Fence

_LOCK = 0.51  # of the head's marker resource, so that one holder excludes another
_LOCK_WAIT_S = 10.0
_DECOY_WAIT_S = 1.0
_GROUP_WAIT_S = 2.0
_READ_WAIT_S = 60.0

Place = tuple[str, list[str]]
"""A node id, and Ray's ids for cards on it."""


def make_group(request: Request, shut: frozenset[str], nodes: Sequence[Node]) -> PlacementGroup:
    """Ask Ray for a group whose GPU bundles keep off the `shut` nodes. The user's own selectors still apply."""
    bundles = [dict(bundle) for bundle in request.bundles]
    selectors = [dict(request.selector(index)) for index in range(len(bundles))]
    spans_nodes = sum(bool(node.resources.get("GPU")) for node in nodes) > 1 and len(bundles) > 1
    for bundle, selector in zip(bundles, selectors, strict=True):
        if spans_nodes and 0.5 < bundle.get("GPU", 0) < 1:
            bundle["GPU"] = 1  # Ray packs by a node's sum of shares, and never places what its cards cannot hold
        if shut and bundle.get("GPU"):
            left = [node.id for node in nodes if node.id not in shut and fit.matches(selector, node.labels)]
            rule = f"in({','.join(left) or 'none'})" if NODE_ID in selector else f"!in({','.join(sorted(shut))})"
            selector[NODE_ID] = rule
    labels: dict[str, Any] = {"bundle_label_selector": selectors} if any(selectors) else {}
    group: PlacementGroup = placement_group(bundles, request.strategy, **labels, **request.options)
    return group


def placed(groups: Sequence[PlacementGroup], timeout_s: float) -> list[PlacementGroup]:
    """The groups that Ray places in time. `PlacementGroup.wait` counts in whole seconds only."""
    futures = {group.ready(): group for group in groups}
    return [futures[each] for each in ray.wait(list(futures), num_returns=len(futures), timeout=timeout_s)[0]]


def free_nodes(nodes: Sequence[Node]) -> list[Node]:
    free = private.free_resources()
    return [replace(node, resources=free.get(node.id, {})) for node in nodes]


def steer(request: Request, count: int, fence: Fence, nodes: Sequence[Node]) -> list[PlacementGroup]:
    """Up to `count` groups for a request, all on usable cards; none if those cards are busy."""
    groups: list[PlacementGroup] = []
    with _lock(), contextlib.ExitStack() as decoys:
        free = free_nodes(nodes)
        room = sum(node.resources.get("GPU", 0) for node in free if node.id not in {*fence.shut, *fence.barred})
        room += _lay_decoys(request, fence, {node.id: node.resources.get("GPU", 0) for node in free}, decoys)
        spare = {**fit.total(node.resources for node in free), "GPU": room}
        try:
            for _ in range(min(count, fit.slots_on(Node("", "", spare), {**fit.total(request.bundles), "GPU": 0}))):
                if fit.units(room) < fit.units(request.gpus):
                    break
                room -= request.gpus
                groups.append(group := make_group(request, fence.shut, nodes))
                if not placed([group], _GROUP_WAIT_S) or not _is_allowed(group, fence):
                    remove_placement_group(groups.pop())
                    break
        except BaseException:
            for group in groups:
                remove_placement_group(group)
            raise
    return groups


def reserve_free(wanted: Mapping[str, Collection[str]], held: contextlib.ExitStack) -> dict[str, list[str]]:
    """Hold those of the wanted cards that are wholly free. Both go by node id and Ray's ids."""
    free = private.free_resources()
    groups = [
        placement_group([{"GPU": 1}], bundle_label_selector=[{NODE_ID: node_id}])
        for node_id in wanted
        if wanted[node_id]
        for _ in range(int(free.get(node_id, {}).get("GPU", 0)))
    ]
    reserved = defaultdict(list)
    try:
        for group in placed(groups, _GROUP_WAIT_S) if groups else ():
            for node_id, (ray_id,) in read_places([(group, 0)]) or ():  # in turn: one worker reads them all
                if ray_id in wanted[node_id]:
                    reserved[node_id].append(ray_id)
                    groups.remove(group)
                    held.callback(remove_placement_group, group)
    finally:
        for group in groups:
            remove_placement_group(group)
    return reserved


def read_places(bundles: Sequence[tuple[PlacementGroup, int]]) -> list[Place] | None:
    """Where these bundles are; None if a node did not answer. No CUDA call is made."""
    futures = [
        _reader()
        .options(
            num_gpus=group.bundle_specs[index]["GPU"],
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        )
        .remote()
        for group, index in bundles
    ]
    try:
        return list(ray.get(futures, timeout=_READ_WAIT_S))
    except ray.exceptions.RayError:
        return None


@functools.cache
def _reader() -> Any:
    def raygpu_read_ids() -> Any:  # local, so that the worker needs no raygpu
        return ray.get_runtime_context().get_node_id(), [str(each) for each in ray.get_gpu_ids()]

    return ray.remote(num_cpus=0, max_calls=0)(raygpu_read_ids)  # by default a GPU task costs a process


@contextlib.contextmanager
def _lock() -> Iterator[None]:
    """Take turns with other jobs, whose decoys would spoil ours. A stalled holder is not waited for: we verify."""
    group = placement_group([{private.HEAD_RESOURCE: _LOCK}])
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


def _lay_decoys(request: Request, fence: Fence, free: Mapping[str, float], decoys: contextlib.ExitStack) -> float:
    """Reserve what is free of the barred cards. Returns how much is free of their neighbours."""
    left = {node_id: fit.units(free.get(node_id, 0)) for node_id in fence.barred}
    room = 0.0
    with contextlib.ExitStack() as usable:  # held until the end, so that smaller decoys go elsewhere
        for size in decoy_sizes(request):
            # One round takes one decoy a node, so a node needs only one worker to read them all.
            nodes = list(left)
            while nodes := [each for each in nodes if left[each] >= fit.units(size)]:
                groups = [placement_group([{"GPU": size}], bundle_label_selector=[{NODE_ID: each}]) for each in nodes]
                try:
                    ready = placed(groups, _DECOY_WAIT_S)
                    places = read_places([(group, 0) for group in ready])
                    if places is None:
                        return 0
                    for group, (node_id, ids) in zip(ready, places, strict=True):
                        left[node_id] -= fit.units(size)
                        barred = bool(fence.barred[node_id].intersection(ids))
                        (decoys if barred else usable).callback(remove_placement_group, group)
                        groups.remove(group)
                        room += 0 if barred else size
                    nodes = [node_id for node_id, _ in places]
                finally:
                    for group in groups:
                        remove_placement_group(group)
    return room


def _is_allowed(group: PlacementGroup, fence: Fence) -> bool:
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    for index, bundle in enumerate(group.bundle_specs):
        if bundle.get("GPU") and nodes[index] in fence.barred:
            places = read_places([(group, index)])
            if places is None or fence.barred[nodes[index]].intersection(places[0][1]):
                return False
    return True
