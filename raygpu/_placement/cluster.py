"""The session's view of a Ray cluster: what fits, why not, and what share a worker gets. See `ports.Cluster`."""

from __future__ import annotations

import copy
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import ray
from ray.util.placement_group import PlacementGroup

from raygpu._core import capacity
from raygpu._core.capacity import Node, Request
from raygpu._core.checks import hung
from raygpu._core.events import Emit, Said
from raygpu._core.limits import Excluded, Limit
from raygpu._core.plan import MEASURED_SHARE, Plan
from raygpu._core.policy import Avoided, CardKey
from raygpu._core.waiting import await_idle
from raygpu._devices.ids import Ids
from raygpu._devices.mask import MASK
from raygpu._devices.nvml import Card
from raygpu._devices.sizes import CONTEXT_ALLOWANCE, rough_size
from raygpu._placement import allow_list, deadlock, retest, steering
from raygpu._placement.decoys import Decoys
from raygpu._placement.idle import claim_idle, give_up_claims, would_fit_if_idle
from raygpu._placement.placer import Placer
from raygpu._placement.pool import Pool
from raygpu._placement.watch import Watch
from raygpu._ray import private
from raygpu._ray.shipping import call_in
from raygpu._worker import check as worker
from raygpu._worker import diagnosis
from raygpu.errors import Finding, RayGpuError, error_for, listed
from raygpu.spec import GpuSpec

_MOST_TO_DIAGNOSE = 4
_CLAIM_EVERY_S = 2.0
_MOST_PIDS = 256


class Cluster:
    retest, end, stacks = retest.Retest, staticmethod(retest.end), staticmethod(retest.stacks)

    def __init__(self, spec: GpuSpec, pool: Pool, emit: Emit, on_claim: Callable[[Ids], None] | None = None) -> None:
        """`on_claim` hears of the idle cards that have been claimed on this process's node."""
        self._spec, self.pool, self._emit, self._on_claim = spec, pool, emit, on_claim
        self.placer, self.watch, self.decoys = Placer(pool), Watch(), Decoys(pool)
        self.is_usable, self.is_avoided = pool.is_usable, pool.is_avoided
        self.driver = ray.get_runtime_context().get_node_id(), os.getpid()
        self._next_claims: dict[Request, float] = {}
        self.packing: dict[str | None, tuple[float, int | None]] = {}
        """By model: a worker's share of a card, and its cap in bytes."""
        self._admitted: set[tuple[Request, Avoided]] = set()

    @property
    def limits(self) -> tuple[Limit, ...]:
        return self.pool.limits

    @property
    def named_limits(self) -> tuple[Limit, ...]:
        return self.pool.named_limits

    @property
    def causes(self) -> list[Finding]:
        return self.pool.causes

    @property
    def avoided(self) -> Avoided:
        return self.pool.avoided

    def verify_limits(self) -> None:
        self.pool.verify_limits()

    @property
    def is_idle(self) -> bool:
        return self.pool.claimed is not None

    def card_count(self, request: Request) -> int:
        return self.pool.card_count(request)

    def fits_in_ray(self, request: Request) -> bool:
        return not capacity.misfit(request, self.pool.all_nodes())

    def is_queued_in_ray(self, request: Request) -> bool:
        return capacity.units(request.gpus) in map(capacity.units, private.gpu_demand())

    def own_process(self, node_id: str, pid: int) -> None:
        if pid not in (pids := self.pool.own_pids.setdefault(node_id, deque(maxlen=_MOST_PIDS))):
            pids.append(pid)

    def give_up_claims(self) -> None:
        if self.pool.claimed:
            give_up_claims(self.pool)
            self._next_claims.clear()

    def offer(self, request: Request) -> tuple[list[Node], dict[CardKey, tuple[str, Card]]]:
        self.pool.start_surveying()
        index, bundle = next((n, each) for n, each in enumerate(request.bundles) if each.get("GPU"))
        nodes = [n for n in self.pool.nodes(request) if capacity.slots([n], bundle, request.selector(index))]
        return self.pool.all_nodes(), {
            (node.id, ray_id): (self.pool.surveys[node.id].machine.host, card)
            for node in nodes
            for ray_id, card in self.pool.usable_cards(node.id, request).items()
        }

    def keep_off(self, cards: Mapping[CardKey, str]) -> None:
        self.pool.kept_off = cards
        self.pool.changed()

    def avoid(self, cards: Collection[CardKey], nodes: Collection[str], causes: Collection[Finding]) -> None:
        self.pool.avoid(cards, nodes, causes)

    def readmit(self, cards: Collection[CardKey], nodes: Collection[str]) -> None:
        if cards or nodes:
            self.pool.readmit(cards, nodes)

    def fits_with(self, request: Request, cards: Collection[CardKey], nodes: Collection[str]) -> bool:
        supposed = copy.copy(self.pool)
        supposed.readmit(cards, nodes)
        return capacity.misfit(request, supposed.nodes(request)) is None

    def refuse_deadlock(self, waiting: Sequence[tuple[PlacementGroup, Request]]) -> None:
        deadlock.refuse(waiting, self.pool)

    def must_grow_for(self, request: Request) -> bool:
        return bool(capacity.misfit(request, self.pool.nodes(request))) and self.pool.can_grow()

    def fits_without(self, request: Request, cards: Collection[CardKey], nodes: Collection[str]) -> bool:
        self.pool.refresh()
        self._tell(self._claim(request, 1, cards, nodes))
        return capacity.misfit(request, self.pool.nodes(request, cards, nodes)) is None

    def card_fails(self, group: PlacementGroup, plan: Plan) -> bool:
        (place,) = steering.read_places([(group, 0)])
        if place is None or not ray.get(call_in(group, worker.check, plan)):
            return False
        self.pool.avoid([(place[0], each) for each in place[1]], [])
        return True

    def _claim(
        self,
        request: Request,
        copies: int | None,
        less_cards: Collection[CardKey] = (),
        less_nodes: Collection[str] = (),
        *,
        more: bool = False,
    ) -> list[str]:
        if request.accelerator_type or request.limits:
            self.pool.start_surveying()
        if self._spec.gpus_per_worker == "auto" and request.gpus == MEASURED_SHARE:  # each begins with a card
            request = request.with_share(1)
        return claim_idle(self.pool, request, copies, less_cards, less_nodes, more=more)

    def _tell(self, claims: Sequence[str]) -> None:
        for line in claims:
            self._emit(Said(line))
        if claims and self.pool.claimed and self._on_claim:
            self._on_claim(self.pool.claimed.ids.get(self.driver[0], ()))

    def _lacks_idle_cards(self, request: Request) -> bool:
        is_short = self.is_idle and bool(request.gpus and capacity.misfit(request, self.pool.nodes(request)))
        return is_short and not self.causes and would_fit_if_idle(self.pool, request)

    def _claim_or_wait(self, request: Request, copies: int | None, *, wait: bool = True) -> None:
        """A sweep that is under way does not wait here: it claims cards as they come free."""
        claims = self._claim(request, copies)

        def why_not() -> str | None:
            if self._lacks_idle_cards(request):
                give_up_claims(self.pool)
                self.pool.refresh()
                claims[:] = self._claim(request, copies, more=True)
            if not (self.pool.claimed and self._lacks_idle_cards(request)):
                return None
            give_up_claims(self.pool)
            return f"too few cards are idle; {listed(self.pool.claimed.passed_over, 10, '; ')}."

        if wait and not self.placer.in_use:
            await_idle(self._spec.wait_timeout_s, self._emit, why_not)
        self._tell(claims)

    def follow_idle(self, request: Request, copies: int | None) -> None:
        if time.monotonic() >= self._next_claims.get(request, 0):
            self._tell(self._claim(request, copies, self.pool.kept_off, more=True))
            self._next_claims[request] = time.monotonic() + _CLAIM_EVERY_S

    def claim_all(self, request: Request) -> None:
        self.pool.refresh()
        self._claim_or_wait(request, None)

    def room_for(self, request: Request) -> int:
        self.pool.refresh()
        return capacity.slots(self.pool.nodes(request), request.bundles[0], request.selector(0), request.strategy)

    def share(self, request: Request, await_card: Callable[[Request], None]) -> float:
        """The tightest card of the request's model decides."""
        pool, model = self.pool, self.pool.model(request)
        if model not in self.packing:
            await_card(request)
            self.claim_all(request)
            slot = (self._spec.gpu_memory or 0) + CONTEXT_ALLOWANCE
            cards = [card for node_id in pool.surveys for card in pool.usable_cards(node_id, request).values()]
            room = min([c.free for c in cards if c.free and c.free >= slot] or [c.total or 0 for c in cards], default=0)
            count = room // slot
            self.packing[model] = (capacity.share_for(count), room // count - CONTEXT_ALLOWANCE) if count else (1, None)
            if count > 1:  # a smaller card, on a node that joins later, would not hold as many
                pool.least_memory[model] = room
                pool.changed()
        return self.packing[model][0]

    def cap(self, request: Request) -> int | None:
        return self.packing.get(self.pool.model(request), (1, None))[1]

    def admit(self, request: Request, copies: int | None = 1, *, wait: bool = True) -> None:
        """The root cause comes first in the error. A cluster that can grow is not refused."""
        if (key := (request, self.avoided)) in self._admitted:
            return
        self._claim_or_wait(request, copies, wait=wait)
        if not wait:  # such a run lasts as long as its job, and nodes may have joined
            self.pool.refresh()
        problem = capacity.misfit(request, self.pool.nodes(request))
        if problem and not (self._lacks_idle_cards(request) or self.pool.can_grow()):
            raise self._refusal(request, problem)
        self._admitted.add(key)

    def _refusal(self, request: Request, finding: Finding) -> RayGpuError:
        pool = self.pool
        if not request.gpus or pool.causes:
            return error_for([*(pool.causes if request.gpus else ()), finding])
        pool.survey((pool.gpu_nodes or [node.id for node in pool.all_nodes()])[:_MOST_TO_DIAGNOSE])
        for each in pool.surveys.values():
            allow_list.verify_mask(each)
        if not any(pool.count(node_id) and each.machine.grant != () for node_id, each in pool.surveys.items()):
            machines = [each.machine for each in pool.surveys.values()]
            findings = [replace(diagnosis.none_in_ray(machine), node=machine.host) for machine in machines]
            silent = [node.name for node in pool.all_nodes() if node.id in pool.silent]
            findings += [replace(hung(self._spec.check_timeout_s), node=name) for name in silent]
            return error_for(findings, no_usable_gpu=True)
        return error_for([replace(finding, found=finding.found + self._why_fewer(request))])

    def _why_fewer(self, request: Request) -> str:
        """Why Ray has more cards than were counted."""
        pool, memory = self.pool, self._spec.gpu_memory
        owned, usable = sum(map(pool.count, pool.gpu_nodes)), pool.card_count(request)
        if owned == usable:
            masks = {each.machine.mask for each in pool.surveys.values()} - {None}
            return f" Ray was started with {MASK}={masks.pop()}." if len(masks) == 1 else ""
        is_excluding = any(isinstance(each, Excluded) for each in pool.limits)
        verb = "exclude_device_ids leaves" if is_excluding else "device_ids allows"
        reasons = [f"{verb} {self.description(request) if usable else 'none'}"] if pool.limits else []
        reasons += [f"a card must have {rough_size(memory)}"] if memory else []
        reasons += [f"a card must be a {model}"] if (model := pool.model(request)) else []
        reasons += pool.claimed.passed_over if pool.claimed else []
        return f" Ray has {owned} GPUs, but {listed(reasons, 10, '; ') or 'some are faulty'}."

    def description(self, request: Request) -> str:
        """For example "GPU 2, 3 on gpu-07"."""
        if not self.pool.surveys:
            count = self.pool.card_count(request)
            return (
                f"any of the cluster's {count} GPUs" if count > 1 else "the cluster's GPU" if count else "GPUs to come"
            )
        places = [
            f"GPU {listed([card.id for card in cards.values()], 16)} on {each.machine.host}"
            for node_id, each in self.pool.surveys.items()
            if (cards := self.pool.usable_cards(node_id, request))
        ]
        return listed(places, 4, "; ") or "no card yet"

    def shortage(self, request: Request) -> str:
        nodes, needed, off_limits = (
            self.pool.nodes(request),
            capacity.total(request.bundles),
            self.pool.off_limits(request),
        )
        free = capacity.total(node.resources for node in steering.free_nodes(nodes))
        text = f"needed {request}; free in Ray: {capacity.bundle_text(free, [n for n in needed if ':' not in n])}"
        if request.gpus and (off_limits.cards or off_limits.nodes):
            text += f", but this run may use only {self.description(request)}"
        if request.gpus and self.pool.kept_off:
            return f"{text}, and {listed(list(self.pool.kept_off.values()), 4, '; ')}."
        if self._lacks_idle_cards(request):
            return f"{text}. No more are idle."
        if capacity.misfit(request, nodes):
            return f"{text}. " + ("The autoscaler has to add a node." if self.pool.can_grow() else "A node has left.")
        return f"{text}. " + ("It is being placed." if self.placer.is_steering else "Other work holds the rest.")
