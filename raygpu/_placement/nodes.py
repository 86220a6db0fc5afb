"""Reaching a worker's node in mid-run. The tasks hold no resource, so they run while the cards are still reserved."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raygpu._core.capacity import CardKey
from raygpu._core.events import Check, Fault
from raygpu._core.plan import CheckSettings, Plan
from raygpu._core.tasks.messages import Process
from raygpu._devices.nvml import Card
from raygpu._placement import holding, watch
from raygpu._placement.inventory import wait_for
from raygpu._ray.shipping import call_in, call_on
from raygpu._worker import check as worker
from raygpu._worker import from_outside

_START_S = 120.0  # for a worker to start and import torch
_ANSWER_S = 20.0


def _by_node(workers: Sequence[Check | Process]) -> dict[str, list[Check | Process]]:
    nodes = defaultdict(list)
    for each in workers:
        nodes[each.node_id].append(each)
    return nodes


class Retest:
    def __init__(self, workers: Sequence[Check], settings: CheckSettings, *, spare_full_cards: bool) -> None:
        fresh = settings.library == "torch"  # other work must not inherit that import
        self._futures = {
            node_id: call_on(node_id, from_outside.try_cards, checks, settings, spare_full_cards, fresh=fresh)
            for node_id, checks in _by_node(workers).items()
        }
        self._deadline = time.monotonic() + _START_S + 3 * from_outside.TRIES * settings.timeout_s

    def faults(self) -> list[tuple[str, Fault]] | None:
        late = ray.wait(list(self._futures.values()), num_returns=len(self._futures), timeout=0)[1]
        can_come = late and any(node["Alive"] and self._futures.get(node["NodeID"]) in late for node in ray.nodes())
        if can_come and time.monotonic() < self._deadline:
            return None
        for future in late:
            ray.cancel(future, force=True)
        return [(node_id, fault) for node_id, future in self._futures.items() for fault in _answer(future) or ()]


class Nodes:
    """See `ports.Nodes`."""

    retest, answers = Retest, staticmethod(holding.node_answers)

    def __init__(self) -> None:
        self.driver = ray.get_runtime_context().get_node_id(), os.getpid()
        self.watch = watch.Watch()

    def read(self, cards: Mapping[CardKey, Card]) -> dict[CardKey, Card]:
        futures = {node_id: call_on(node_id, watch.read, node_id, its) for node_id, its in watch.by_node(cards).items()}
        wait_for(futures, _ANSWER_S)
        readings = filter(None, map(_answer, futures.values()))
        return {(each.node_id, ray_id): card for each in readings for ray_id, (card, _) in each.cards.items()}

    def failing_cards(self, group: PlacementGroup, plan: Plan) -> list[CardKey]:
        (place,) = holding.read_places([(group, 0)])
        has_failed = place is not None and ray.get(call_in(group, worker.check, plan))
        return [(place[0], each) for each in place[1]] if place and has_failed else []

    def end(self, workers: Sequence[Check]) -> None:
        _ask(from_outside.end, workers)

    def stacks(self, workers: Sequence[Check]) -> list[tuple[str, ...]]:
        answers = _ask(from_outside.stacks, workers)
        return [(answers[each.node_id] or {}).get(each.pid, ()) for each in workers]

    def ended(self, processes: Collection[Process]) -> set[Process]:
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        answers = _ask(from_outside.ended, [each for each in processes if each.node_id in alive])
        return {each for each in processes if each.node_id not in alive or each in (answers[each.node_id] or ())}


def _ask(function: Any, workers: Sequence[Check | Process]) -> dict[str, Any]:
    futures = {node_id: call_on(node_id, function, checks) for node_id, checks in _by_node(workers).items()}
    wait_for(futures, _ANSWER_S)
    return {node_id: _answer(future) for node_id, future in futures.items()}


def _answer(future: Any) -> Any:
    with contextlib.suppress(ray.exceptions.RayError):
        return ray.get(future, timeout=0)
    return None
