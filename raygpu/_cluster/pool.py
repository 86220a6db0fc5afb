"""The cards that one run may use: the cluster's, less what the allow-list and the run's faults rule out."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import ray

from raygpu._check import diagnosis
from raygpu._check.order import Pin, node_names
from raygpu._cluster import fit, pins, private, start
from raygpu._cluster.fit import Node, Request
from raygpu._cluster.log import say
from raygpu._cluster.recovery import CardKey
from raygpu._cluster.survey import Survey, claim_idle, survey
from raygpu._devices.machine import is_model
from raygpu._devices.mask import MASK, meaning
from raygpu._devices.nvml import Card
from raygpu._devices.sizes import CONTEXT_ALLOWANCE, rough_size
from raygpu.errors import Finding, RayGpuError, error_for, listed
from raygpu.spec import GpuSpec

_MOST_TO_DIAGNOSE = 4
_LEAST_SURVEY_S = 30  # it may include starting a worker


@dataclass(frozen=True)
class Fence:
    """Where GPU bundles must not land."""

    shut: frozenset[str]
    """Nodes with no usable card. A label selector keeps bundles off them."""
    barred: Mapping[str, frozenset[str]]
    """For each node with both kinds of card, Ray's ids for the wrong ones. These take steering."""


class Pool:
    """Nodes are surveyed only when the spec, or an error to be explained, calls for more than Ray's counts."""

    def __init__(self, spec: GpuSpec) -> None:
        self._spec = spec
        self._nodes: dict[str, Node] = {}
        self._names: dict[str, tuple[str, ...]] = {}
        self._silent: set[str] = set()
        self._avoided: set[CardKey] = set()
        self._avoided_nodes: set[str] = set()
        self._claims: list[Any] = []
        self._passed_over: list[str] = []
        self._model = spec.accelerator_type
        self._fence: Fence | None = None
        self.surveys: dict[str, Survey] = {}
        self.pins: list[Pin] = []
        given = [ids for ids in (start.job_pin(), spec.device_ids) if ids is not None]
        self.wants_idle = "idle" in given
        own_mask = private.started_here() and bool(os.environ.get(MASK))
        self._surveying = bool(given or spec.gpu_memory or spec.accelerator_type or own_mask)
        self.refresh()
        for each in self.surveys.values():
            pins.verify_mask(each)
        here = self.surveys.get(ray.get_runtime_context().get_node_id())
        if own_mask and here and (late := pins.late_mask(here)):
            self.pins.append(late)
        for pin in given:
            if pin != "idle":
                if any(each.cards and meaning(each.machine.mask) != () for each in self.surveys.values()):
                    pins.verify(pin, self.surveys, self._names, self.pins)
                self.pins.append(pin)
        self._fence = None

    def refresh(self) -> None:
        """Take note of nodes that have joined or left."""
        alive = [node for node in ray.nodes() if node["Alive"]]
        if {node["NodeID"] for node in alive} != set(self._nodes):
            self._fence = None
            self._nodes = {
                n["NodeID"]: Node(n["NodeID"], n["NodeManagerHostname"], n["Resources"], n["Labels"]) for n in alive
            }
            self._names = {
                n["NodeID"]: node_names(n["NodeID"], n["NodeManagerAddress"], n["NodeManagerHostname"]) for n in alive
            }
            self.surveys = {node_id: each for node_id, each in self.surveys.items() if node_id in self._nodes}
        if self._surveying:
            self._survey(self.gpu_nodes)

    def _survey(self, node_ids: Collection[str]) -> None:
        new = {each: self._count(each) for each in node_ids if each not in self.surveys and each not in self._silent}
        for node_id, result in survey(new, max(self._spec.check_timeout_s, _LEAST_SURVEY_S)).items() if new else ():
            self._fence = None
            if result:
                self.surveys[node_id] = result
            else:
                self._silent.add(node_id)
                say(f"{self._nodes[node_id].name} has left, or its driver hangs; avoiding the node from now on.")

    def narrow(self, pin: Pin | None = None, model: str | None = None) -> None:
        """Add an allow-list, or a model of card, that only became known with the request."""
        if pin is not None:
            self.pins.append(pin)
        self._model = model or self._model
        self._surveying, self._fence = True, None
        self.refresh()

    def narrowed(self, pin: Pin) -> Pool:
        """A separate pool, with one more allow-list."""
        other = copy.copy(self)
        other.pins, other.surveys, other._claims = list(self.pins), dict(self.surveys), []
        other.narrow(pin)
        return other

    def claim_idle(self, most: int | None, per_worker: int) -> list[str]:
        """Narrow the pool to idle cards, and keep other raygpu jobs off them. Returns what to tell the user."""
        self.wants_idle = False
        chosen, lines = {}, []
        here = ray.get_runtime_context().get_node_id()
        for node_id in sorted(self.surveys, key=lambda each: each != here):
            if most is not None and most <= 0:
                break
            own_pids = [os.getpid()] if node_id == here else []
            actor, taken, reasons = claim_idle(node_id, self.usable_cards(node_id), most, own_pids)
            self._claims.append(actor)
            self._passed_over += reasons
            chosen[node_id] = tuple(card.id for card in taken)
            lines.append(start.idle_text(self.surveys[node_id].machine, taken, reasons))
            if most is not None:
                most -= len(taken) // per_worker * per_worker
        if chosen:
            self.narrow(chosen)
        return lines

    def close(self) -> None:
        while self._claims:
            ray.kill(self._claims.pop())

    def avoid(self, cards: Collection[CardKey], nodes: Collection[str]) -> None:
        self._avoided.update(cards)
        self._avoided_nodes.update(nodes)
        self._fence = None

    @property
    def gpu_nodes(self) -> list[str]:
        return [node_id for node_id in self._nodes if self._count(node_id)]

    def _count(self, node_id: str) -> int:
        return int(self._nodes[node_id].resources.get("GPU", 0))

    def _suits(self, node_id: str, card: Card) -> bool:
        machine, memory = self.surveys[node_id].machine, self._spec.gpu_memory
        return (
            pins.allows(self.pins, self._names[node_id], card)
            and not (memory and card.total and card.total < memory)
            and not (self._model and machine.is_mixed and not is_model(card, self._model))
            and meaning(machine.mask) != ()
        )

    def usable_cards(self, node_id: str) -> list[Card]:
        fence = self.fence()
        cards = self.surveys[node_id].cards if node_id in self.surveys and node_id not in fence.shut else {}
        return [card for ray_id, card in cards.items() if ray_id not in fence.barred.get(node_id, ())]

    def fence(self) -> Fence:
        if self._fence is None:
            wrong: dict[str, set[str]] = {node_id: set() for node_id in self.gpu_nodes}
            for node_id, ray_id in self._avoided:
                wrong.get(node_id, set()).add(ray_id)
            for node_id, each in self.surveys.items():
                wrong.get(node_id, set()).update(i for i, card in each.cards.items() if not self._suits(node_id, card))
            shut = (
                {each for each in wrong if len(wrong[each]) >= self._count(each)} | self._avoided_nodes | self._silent
            )
            self._fence = Fence(
                frozenset(shut), {n: frozenset(ids) for n, ids in wrong.items() if ids and n not in shut}
            )
        return self._fence

    def nodes(self, less_cards: Collection[CardKey] = (), less_nodes: Collection[str] = ()) -> list[Node]:
        """The nodes, counting only usable cards, and not those given either."""
        fence = self.fence()
        result = []
        for node_id, node in self._nodes.items():
            wrong = {*fence.barred.get(node_id, ()), *(ray_id for each, ray_id in less_cards if each == node_id)}
            count = 0 if node_id in fence.shut or node_id in less_nodes else max(self._count(node_id) - len(wrong), 0)
            result.append(replace(node, resources={**node.resources, "GPU": count}))
        return result

    def card_count(self) -> int:
        return int(sum(node.resources["GPU"] for node in self.nodes()))

    def packing(self) -> tuple[float, int]:
        """For gpus_per_worker="auto": a worker's share of a card, and its cap in bytes. The tightest card decides."""
        need = self._spec.gpu_memory or 0
        slot = need + CONTEXT_ALLOWANCE
        cards = [card for node_id in self.surveys for card in self.usable_cards(node_id)]
        rooms = [card.free for card in cards if card.free and card.free >= slot] or [c.total or 0 for c in cards]
        count = min(rooms, default=0) // slot
        return (fit.share_for(count), min(rooms) // count - CONTEXT_ALLOWANCE) if count else (1, 0)

    def admit(self, request: Request) -> None:
        """Raise if a request can never fit, with the root cause first. A cluster that can grow is not refused."""
        problem = fit.misfit(request, self.nodes())
        fixed_cards = any(isinstance(pin, dict) for pin in self.pins) and bool(self.surveys)
        if problem is None or (private.can_grow() and not fixed_cards):
            return
        if request.gpus:
            self._survey(self.gpu_nodes[:_MOST_TO_DIAGNOSE] or list(self._nodes)[:_MOST_TO_DIAGNOSE])
            for each in self.surveys.values():
                pins.verify_mask(each)
            if not any(self._count(n) and meaning(s.machine.mask) != () for n, s in self.surveys.items()):
                raise self._no_gpu()
        found = problem.found + (self._narrowed() if request.gpus else "")
        raise error_for([Finding("insufficient-resources", found, problem.fix)])

    def _no_gpu(self) -> RayGpuError:
        findings = [replace(diagnosis.none_in_ray(s.machine), node=s.machine.host) for s in self.surveys.values()]
        findings += [
            replace(diagnosis.hung(self._spec.check_timeout_s), node=self._nodes[n].name) for n in self._silent
        ]
        return error_for(findings, no_usable_gpu=True)

    def _narrowed(self) -> str:
        """Why Ray has more cards than were counted."""
        owned = sum(map(self._count, self._nodes))
        if owned == self.card_count():
            masks = {each.machine.mask for each in self.surveys.values()} - {None}
            return f" Ray was started with {MASK}={masks.pop()}." if len(masks) == 1 else ""
        limits = [f"device_ids allows {self.description()}"] if self.pins else []
        limits += [f"a card must have {rough_size(self._spec.gpu_memory)}"] if self._spec.gpu_memory else []
        limits += [f"a card must be a {self._model}"] if self._model else []
        return f" Ray has {owned} GPUs, but {listed([*limits, *self._passed_over], 10, '; ') or 'some are faulty'}."

    def description(self) -> str:
        """For example "GPU 2, 3 on gpu-07"."""
        if not self.surveys:
            count = self.card_count()
            return (
                f"any of the cluster's {count} GPUs" if count > 1 else "the cluster's GPU" if count else "GPUs to come"
            )
        places = [
            f"GPU {listed([card.id for card in cards], 16)} on {each.machine.host}"
            for node_id, each in self.surveys.items()
            if (cards := self.usable_cards(node_id))
        ]
        return listed(places, 4, "; ") or "no card yet"


def cards_for(request: Request, copies: int | None) -> tuple[int | None, int]:
    """How many cards `copies` of a request take at once, and how many of them must share a node."""
    shares = [bundle["GPU"] for bundle in request.bundles if bundle.get("GPU")]
    cards = sum(share if share >= 1 else 1 / fit.per_card(share) for share in shares)
    return None if copies is None else math.ceil(round(cards * copies, 6)), math.ceil(max(shares, default=1))
