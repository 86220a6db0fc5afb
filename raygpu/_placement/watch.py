"""Reading cards again and again in mid-run, through an actor on each node. No call here waits for a node."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import ray

from raygpu._core.capacity import CardKey
from raygpu._core.events import NodeReading
from raygpu._devices import nvml
from raygpu._devices.nvml import Card
from raygpu._ray import private
from raygpu._ray.mailbox import on_node
from raygpu._ray.shipping import start_helper

_EVERY_S, _LINGER_S = 1.0, 30.0
_HOST_RESERVE = 0.1  # Ray kills workers when 95% of a node's memory is in use


def read(node_id: str, cards: Mapping[str, Card]) -> NodeReading:
    """On the node. `cards` go by Ray's id."""
    now, (total, used) = time.time(), private.host_memory()
    readings = {ray_id: (nvml.refreshed(card), nvml.utilization(card)) for ray_id, card in cards.items()}
    return NodeReading(node_id, now, readings, int(total * (1 - _HOST_RESERVE)) - used)


def by_node(cards: Mapping[CardKey, Card]) -> dict[str, dict[str, Card]]:
    nodes: dict[str, dict[str, Card]] = defaultdict(dict)
    for (node_id, ray_id), card in cards.items():
        nodes[node_id][ray_id] = card
    return nodes


class _Reader:
    read = staticmethod(read)


class Watch:
    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}
        self._futures: dict[str, Any] = {}
        self._asked_at: dict[str, float] = {}
        self._next = 0.0

    def __call__(self, cards: Mapping[CardKey, Card]) -> list[NodeReading]:
        """Have these cards read, and return the readings that have come in since the last call."""
        futures, readings = list(self._futures.values()), []
        done = ray.wait(futures, num_returns=len(futures), timeout=0)[0] if futures else []
        for node_id in [each for each, future in self._futures.items() if future in done]:
            with contextlib.suppress(ray.exceptions.RayError):
                readings.append(ray.get(self._futures.pop(node_id)))
        if cards and time.monotonic() >= self._next:
            self._next = time.monotonic() + _EVERY_S
            for node_id, its in by_node(cards).items():
                self._asked_at[node_id] = time.monotonic()
                if node_id not in self._actors:
                    self._actors[node_id] = start_helper(_Reader, max_restarts=-1, **on_node(node_id))
                if node_id not in self._futures:
                    self._futures[node_id] = self._actors[node_id].call.remote("read", node_id, its)
        for node_id in [each for each in self._actors if time.monotonic() - self._asked_at[each] > _LINGER_S]:
            ray.kill(self._actors.pop(node_id))
        return readings

    def close(self) -> None:
        while self._actors:
            ray.kill(self._actors.popitem()[1])
