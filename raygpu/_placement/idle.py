"""device_ids="idle" on a running cluster: claiming as many cards as a run can use, and others when those fail."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import ray

from raygpu._core import capacity
from raygpu._core.capacity import Node, Request
from raygpu._core.policy import CardKey
from raygpu._devices.idle import Claims
from raygpu._devices.machine import Machine
from raygpu._devices.nvml import Card
from raygpu._placement import steering
from raygpu._placement.inventory import wait_for
from raygpu._placement.pool import Pool
from raygpu._ray import job, private
from raygpu._ray.mailbox import on_node
from raygpu._ray.shipping import shipped
from raygpu.errors import listed


def claim_idle(
    pool: Pool,
    request: Request,
    copies: int | None = 1,
    less_cards: Collection[CardKey] = (),
    less_nodes: Collection[str] = (),
    *,
    more: bool = False,
) -> list[str]:
    """Claim idle cards for `copies` of a request, or all for None. Returns what to tell the user.

    After the first time, it claims only what one copy lacks, unless `more` is set.
    The cards and nodes given do not count.
    """
    claimed = pool.claimed
    if claimed is None or not request.gpus:
        return []
    nodes = pool.nodes(request, less_cards, less_nodes)
    if claimed.ids and not more and not capacity.misfit(request, nodes):
        return []
    most, together, most_on_a_node = _cards_for(request, copies if more or not claimed.ids else 1)
    have = {node.id: int(node.resources["GPU"]) if claimed.ids else 0 for node in nodes}
    offered = {
        node.id: pool.unclaimed(node.id, request) for node in nodes if node.id not in {*less_nodes, *claimed.silent}
    }
    fitting = [n.id for n in nodes if n.id in offered and _can_host(n, have[n.id] + len(offered[n.id]), request)]
    if not fitting and not claimed.ids:  # the request is about to be refused, or to get new nodes
        pool.claimed = None
        return []

    def counted(node_id: str) -> float:
        return min(have[node_id] // together * together, most_on_a_node)

    lines = []
    here, free = ray.get_runtime_context().get_node_id(), private.free_resources()
    for node_id in sorted(fitting, key=lambda each: (each != here, -free.get(each, {}).get("GPU", 0))):
        missing = most - sum(map(counted, fitting))
        wanted = min(min(missing + counted(node_id), most_on_a_node) - have[node_id], len(offered[node_id]))
        if missing <= 0 or wanted <= 0:
            continue
        cards, is_first = list(offered[node_id].values()), node_id not in claimed.holders
        if is_first or not more:
            cards = _free_in_ray_first(pool, node_id, offered[node_id], free.get(node_id, {}).get("GPU", 0))
        claimed.holders[node_id] = claimed.holders.get(node_id) or _holder_on(node_id)
        own_pids = [*pool.own_pids.get(node_id, ()), *[os.getpid()] * (node_id == here)]
        future = claimed.holders[node_id].take.remote(cards, int(wanted), own_pids)
        wait_for({node_id: future}, pool.patience_s)
        try:
            taken, reasons = ray.get(future, timeout=0)
        except (ray.exceptions.GetTimeoutError, ray.exceptions.RayActorError):
            taken, reasons = [], ["the node has left, or its driver hangs"]
            claimed.silent.add(node_id)
        claimed.reasons[node_id] = reasons
        claimed.ids[node_id] = (*claimed.ids.get(node_id, ()), *(card.id for card in taken))
        have[node_id] += len(taken)
        for card in taken:
            job.note_idle(card)
        survey, idle = pool.surveys[node_id], {card.id: card for card in taken}  # the survey may show earlier holders
        pool.surveys[node_id] = replace(survey, cards={i: idle.get(card.id, card) for i, card in survey.cards.items()})
        if taken or not more:
            lines.append(idle_text(pool.surveys[node_id].machine, taken, [] if more else reasons))
    pool.changed()
    return lines


def would_fit_if_idle(pool: Pool, request: Request) -> bool:
    """Whether waiting for colleagues can help."""
    assert pool.claimed
    nodes = [
        replace(n, resources={**n.resources, "GPU": n.resources["GPU"] + len(pool.unclaimed(n.id, request))})
        for n in pool.nodes(request)
        if n.id not in pool.claimed.silent
    ]
    return not capacity.misfit(request, nodes)


def give_up_claims(pool: Pool) -> None:
    """Two jobs that each wait for a second card must not keep their first from each other."""
    assert pool.claimed
    for node_id in [each for each, ids in pool.claimed.ids.items() if ids]:
        pool.claimed.holders[node_id].release.remote()
        pool.claimed.ids[node_id] = ()
    pool.changed()


def idle_text(machine: Machine, taken: list[Card], reasons: list[str]) -> str:
    passed_over = f" Passed over {listed(reasons, 16, '; ')}." if reasons else ""
    return f"idle on {machine.host}: took {machine.listing(taken)}.{passed_over}"


def _cards_for(request: Request, copies: int | None) -> tuple[float, int, float]:
    """How many cards `copies` of a request take at once, how many must share a node, and how many can."""
    shares = [bundle["GPU"] for bundle in request.bundles if bundle.get("GPU")]
    cards = sum(share if share >= 1 else 1 / capacity.per_card(share) for share in shares)
    together = math.ceil(round(cards, 6) if request.strategy == "STRICT_PACK" else max(shares))
    if copies is None:
        return math.inf, together, math.inf
    if request.strategy == "STRICT_SPREAD":
        return together * copies * len(shares), together, together * copies
    return math.ceil(round(cards * copies, 6)), together, math.inf


def _can_host(node: Node, cards: int, request: Request) -> bool:
    node = replace(node, resources={**node.resources, "GPU": cards})
    return any(
        bundle.get("GPU") and capacity.slots([node], bundle, request.selector(index))
        for index, bundle in enumerate(request.bundles)
    )


def _free_in_ray_first(pool: Pool, node_id: str, cards: Mapping[str, Card], free: float) -> list[Card]:
    """A card that a colleague has reserved looks idle until the colleague's work starts."""
    if not 1 <= free < len(pool.surveys[node_id].cards):
        return list(cards.values())
    with contextlib.ExitStack() as held:
        unreserved = steering.reserve_free({node_id: cards.keys()}, held)[node_id]
    return [cards[ray_id] for ray_id in sorted(cards, key=lambda each: each not in unreserved)]


def _holder_on(node_id: str) -> Any:
    """An actor with `Claims.take`, whose life holds the claims."""
    new_claims = shipped(Claims)

    class RayGpuClaims:
        def __init__(self) -> None:
            self.claims = new_claims()

        def take(self, *args: Any) -> Any:
            return self.claims.take(*args)

        def release(self) -> None:
            self.claims.release()

    return ray.remote(RayGpuClaims).options(max_restarts=2, max_task_retries=2, **on_node(node_id)).remote()
