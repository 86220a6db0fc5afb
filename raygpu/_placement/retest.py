"""Reaching a worker's node in mid-run. The tasks hold no resource, so they run while the cards are still reserved."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ray

from raygpu._core.events import Check, Fault
from raygpu._core.plan import CheckSettings
from raygpu._placement.inventory import wait_for
from raygpu._ray.shipping import call_on
from raygpu._worker import from_outside

_START_S = 120.0  # for a worker to start and import torch
_ANSWER_S = 20.0


def _by_node(workers: Sequence[Check]) -> dict[str, list[Check]]:
    nodes = defaultdict(list)
    for each in workers:
        nodes[each.node_id].append(each)
    return nodes


class Retest:
    def __init__(self, workers: Sequence[Check], settings: CheckSettings, *, spare_full_cards: bool) -> None:
        self._futures = {
            node_id: call_on(node_id, from_outside.try_cards, checks, settings, spare_full_cards, fresh=True)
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


def end(workers: Sequence[Check]) -> None:
    _ask(from_outside.end, workers)


def stacks(workers: Sequence[Check]) -> list[tuple[str, ...]]:
    answers = _ask(from_outside.stacks, workers)
    return [(answers[each.node_id] or {}).get(each.pid, ()) for each in workers]


def _ask(function: Any, workers: Sequence[Check]) -> dict[str, Any]:
    futures = {node_id: call_on(node_id, function, checks) for node_id, checks in _by_node(workers).items()}
    wait_for(futures, _ANSWER_S)
    return {node_id: _answer(future) for node_id, future in futures.items()}


def _answer(future: Any) -> Any:
    with contextlib.suppress(ray.exceptions.RayError):
        return ray.get(future, timeout=0)
    return None
