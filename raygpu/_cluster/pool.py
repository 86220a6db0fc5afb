"""The cards that one run may use: the cluster's, less what the allow-list and the run's faults rule out."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from raygpu._check import diagnosis, selection
from raygpu._check.order import Excluded, Limit, Pin, allows
from raygpu._check.selection import Selection
from raygpu._cluster import fit, pins, private
from raygpu._cluster.fit import Node, Request
from raygpu._cluster.log import say
from raygpu._cluster.recovery import CardKey
from raygpu._cluster.survey import Survey, survey
from raygpu._devices.ids import Ids
from raygpu._devices.machine import is_model
from raygpu._devices.mask import MASK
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


@dataclass
class Claimed:
    """The cards that device_ids="idle" has taken so far."""

    ids: dict[str, Ids] = field(default_factory=dict)
    holders: list[Any] = field(default_factory=list)
    """The actors whose lives hold the claims."""
    passed_over: list[str] = field(default_factory=list)


class Pool:
    """Nodes are surveyed only when the spec, or an error to be explained, calls for more than Ray's counts."""

    def __init__(self, spec: GpuSpec) -> None:
        self._spec = spec
        self._nodes: dict[str, Node] = {}
        self._names: dict[str, tuple[str, ...]] = {}
        self._silent: set[str] = set()
        self._avoided: set[CardKey] = set()
        self._avoided_nodes: set[str] = set()
        self._model = spec.accelerator_type
        self._least_memory = spec.gpu_memory or 0
        self._fence: Fence | None = None
        self._whole: Pool | None = None
        self.surveys: dict[str, Survey] = {}
        self.pins: list[Limit] = []
        self.causes: list[Finding] = []
        """Why cards and nodes are being avoided."""
        self.warnings: list[Finding] = []
        """What is doubtful in exclude_device_ids."""
        given = selection.of_job(), Selection(spec.device_ids, spec.exclude_device_ids)
        self.claimed = Claimed() if any(each.device_ids == "idle" for each in given) else None
        self._unverified = given[0].limits + [each for each in given[1].limits if each not in given[0].limits]
        here = ray.get_runtime_context().get_node_id()
        own_mask = private.started_here() and bool(os.environ.get(MASK))
        is_limited = self._unverified or self.claimed or own_mask or "SLURM_JOB_ID" in os.environ
        self.surveying = bool(is_limited or spec.gpu_memory or spec.accelerator_type)
        self.refresh()
        for each in self.surveys.values():
            pins.verify_mask(each)
        if own_mask and here in self.surveys and (late := pins.late_mask(self.surveys[here])):
            self.pins.append(late)
        elif not own_mask and not self._names_cards and pins.driver_is_masked(self._count(here)):
            self._heed_drivers_mask(here)
        if private.started_here() and here in self.surveys:
            self._unverified = [
                pins.limit_by_node_id(each, here, self.surveys[here].machine) for each in self._unverified
            ]
        self._masks = list(self.pins)
        self.pins += self._unverified
        self._fence = None
        self.verify_pins()

    @property
    def _names_cards(self) -> bool:
        return any(not isinstance(each, Excluded) for each in self._unverified)

    def _heed_drivers_mask(self, here: str) -> None:
        """`CUDA_VISIBLE_DEVICES=2,3 python script.py` means those cards, also when Ray was running already."""
        if self.gpu_nodes == [here]:
            self.narrow()
            if here in self.surveys and (ids := pins.drivers_cards(self.surveys[here])):
                self.pins.append(ids)
                return
        mask = pins.users_variables()[MASK]
        say(f"this process has {MASK}={mask!r}, which does not bind the cluster's workers; device_ids does.")

    def verify_pins(self) -> None:
        """Raise `unknown-device`. On a cluster with no card so far, that has to wait for the first."""
        if any(each.cards and each.machine.grant != () for each in self.surveys.values()):
            earlier = list(self._masks)
            for limit in self._unverified:
                if isinstance(limit, Excluded):
                    machines = {node_id: each.machine for node_id, each in self.surveys.items()}
                    self.warnings += pins.verify_excluded(limit.ids, machines, self._names)
                else:
                    pins.verify(limit, self.surveys, self._names, earlier)
                    earlier.append(limit)
            self._unverified = []

    def refresh(self) -> None:
        """Take note of nodes that have joined or left."""
        alive = [node for node in ray.nodes() if node["Alive"]]
        if {node["NodeID"] for node in alive} != set(self._nodes):
            self._fence = None
            self._nodes = {
                n["NodeID"]: Node(n["NodeID"], n["NodeManagerHostname"], n["Resources"], n["Labels"]) for n in alive
            }
            self._names = pins.names_of(alive)
            self.surveys = {node_id: each for node_id, each in self.surveys.items() if node_id in self._nodes}
        if self.surveying:
            self._survey(self.gpu_nodes)

    @property
    def patience_s(self) -> float:
        """How long a node gets to look at its cards."""
        return max(self._spec.check_timeout_s, _LEAST_SURVEY_S)

    def _survey(self, node_ids: Collection[str]) -> None:
        new = {each: self._count(each) for each in node_ids if each not in self.surveys and each not in self._silent}
        for node_id, result in survey(new, self.patience_s).items() if new else ():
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
        self.surveying, self._fence = True, None
        self.refresh()

    def narrowed(self, pin: Pin) -> Pool:
        """A separate pool, with one more allow-list."""
        other = copy.copy(self)
        other.pins, other.surveys, other._whole = list(self.pins), dict(self.surveys), self
        other.narrow(pin)
        return other

    @property
    def allow_lists(self) -> tuple[Limit, ...]:
        """All that a worker's card must be on. The claims are not copied, so a queued worker sees later ones."""
        return (*self.pins, self.claimed.ids) if self.claimed and self.claimed.ids else tuple(self.pins)

    def unclaimed(self, node_id: str) -> dict[str, Card]:
        """By Ray's id, the cards that would be usable if they were claimed."""
        if node_id not in self.surveys or node_id in self._avoided_nodes or not self.claimed:
            return {}
        return {
            ray_id: card
            for ray_id, card in self.surveys[node_id].cards.items()
            if self._suits(node_id, card, self.pins) and card.id not in self.claimed.ids.get(node_id, ())
        }

    def close(self) -> None:
        while self.claimed and self.claimed.holders:
            ray.kill(self.claimed.holders.pop())

    def avoid(self, cards: Collection[CardKey], nodes: Collection[str], causes: Collection[Finding] = ()) -> None:
        self._avoided.update(cards)
        self._avoided_nodes.update(nodes)
        self.causes += [each for each in causes if each not in self.causes]
        self.changed()

    def changed(self) -> None:
        """Avoided and claimed cards are shared with the pool that this one was narrowed from."""
        self._fence = None
        if self._whole:
            self._whole.changed()

    @property
    def gpu_nodes(self) -> list[str]:
        return [node_id for node_id in self._nodes if self._count(node_id)]

    def _count(self, node_id: str) -> int:
        return int(self._nodes[node_id].resources.get("GPU", 0))

    def _suits(self, node_id: str, card: Card, allow_lists: Sequence[Limit]) -> bool:
        machine, memory = self.surveys[node_id].machine, self._least_memory
        return (
            allows(allow_lists, self._names[node_id], card)
            and not (memory and card.total and card.total < memory)
            and not (self._model and machine.is_mixed and not is_model(card, self._model))
            and machine.grant != ()
            and not machine.slurm_withholds(card)
        )

    def usable_cards(self, node_id: str) -> list[Card]:
        fence = self.fence()
        cards = self.surveys[node_id].cards if node_id in self.surveys and node_id not in fence.shut else {}
        return [card for ray_id, card in cards.items() if ray_id not in fence.barred.get(node_id, ())]

    def offers(self, node_id: str, uuid: str | None) -> bool:
        return node_id not in self.surveys or any(card.uuid == uuid for card in self.usable_cards(node_id))

    def fence(self) -> Fence:
        if self._fence is None:
            wrong: dict[str, set[str]] = {node_id: set() for node_id in self.gpu_nodes}
            for node_id, ray_id in self._avoided:
                wrong.get(node_id, set()).add(ray_id)
            lists = self.allow_lists
            for node_id, each in self.surveys.items():
                wrong.get(node_id, set()).update(i for i, c in each.cards.items() if not self._suits(node_id, c, lists))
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

    def all_nodes(self) -> list[Node]:
        """With all the cards that Ray has."""
        return list(self._nodes.values())

    def card_count(self) -> int:
        return int(sum(node.resources["GPU"] for node in self.nodes()))

    def packing(self) -> tuple[float, int]:
        """For gpus_per_worker="auto": a worker's share of a card, and its cap in bytes. The tightest card decides."""
        need = self._spec.gpu_memory or 0
        slot = need + CONTEXT_ALLOWANCE
        cards = [card for node_id in self.surveys for card in self.usable_cards(node_id)]
        rooms = [card.free for card in cards if card.free and card.free >= slot] or [c.total or 0 for c in cards]
        count = min(rooms, default=0) // slot
        if not count:
            return 1, 0
        if count > 1:  # a smaller card, on a node that joins later, would not hold as many
            self._least_memory, self._fence = min(rooms), None
        return fit.share_for(count), min(rooms) // count - CONTEXT_ALLOWANCE

    def can_grow(self) -> bool:
        """Whether an autoscaler may add cards that the run can use."""
        lists = [each for each in self.allow_lists if not isinstance(each, Excluded)]
        by_name = any(isinstance(pin, dict) or all(isinstance(each, str) for each in pin) for pin in lists)
        return not (by_name and self.surveys) and private.can_grow()

    def admit(self, request: Request) -> None:
        """Raise if a request can never fit, with the root cause first. A cluster that can grow is not refused."""
        problem = fit.misfit(request, self.nodes())
        if problem is None or self.can_grow():
            return
        if self.causes and request.gpus:
            raise error_for([*self.causes, Finding("insufficient-resources", problem.found, problem.fix)])
        if request.gpus:
            self._survey(self.gpu_nodes[:_MOST_TO_DIAGNOSE] or list(self._nodes)[:_MOST_TO_DIAGNOSE])
            for each in self.surveys.values():
                pins.verify_mask(each)
            if not any(self._count(n) and s.machine.grant != () for n, s in self.surveys.items()):
                raise self._no_gpu()
        found = problem.found + (self._narrowed() if request.gpus else "")
        in_use = request.gpus and self.claimed and self.claimed.passed_over
        fix = "wait until more cards are idle, or name cards to share." if in_use else problem.fix
        raise error_for([Finding("insufficient-resources", found, fix)])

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
        allowed = self.description() if self.card_count() else "none"
        is_excluding = any(isinstance(each, Excluded) for each in self.allow_lists)
        limits = [f"{'exclude_device_ids leaves' if is_excluding else 'device_ids allows'} {allowed}"]
        limits = limits if self.allow_lists else []
        limits += [f"a card must have {rough_size(self._spec.gpu_memory)}"] if self._spec.gpu_memory else []
        limits += [f"a card must be a {self._model}"] if self._model else []
        limits += self.claimed.passed_over if self.claimed else []
        return f" Ray has {owned} GPUs, but {listed(limits, 10, '; ') or 'some are faulty'}."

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
