"""Which cards Ray gave this process, and whether it may use them. No CUDA call is made here."""

from __future__ import annotations

import math
import os
import reprlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace

import ray

from raygpu._check.examine import fault_at
from raygpu._check.order import Fault, Order, Pin, Seat, ids_for_node, node_names
from raygpu._devices.machine import Machine, names
from raygpu._devices.mask import MASK, bad_mask, is_clean
from raygpu._devices.nvml import Card
from raygpu.errors import Finding

_NO_MASK = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"  # for code that picks its card itself


def raylet_entries() -> list[str] | None:
    """The mask that this worker's node was started with, split as Ray splits it."""
    # Private, but the variable itself is overwritten (or, before Ray 2.56, blanked) before any task runs.
    entries: list[str] | None = ray._private.worker.global_worker.original_visible_accelerator_ids["GPU"]
    return entries


def visible_entries() -> list[str] | None:
    mask = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get(MASK))
    return None if mask is None else mask.split(",")


def cards_of(machine: Machine, ray_ids: Sequence[str], *, ask_cuda: bool = True) -> list[Card]:
    """The cards behind Ray's ids. Where NVML does not know one, Ray's id stands in."""
    found = machine.behind(ray_ids, ask_cuda=ask_cuda)
    return [
        card or (Card(int(each)) if each.strip().isdecimal() and not machine.cards else Card(name=f"Ray's id {each}"))
        for each, card in zip(ray_ids, found, strict=True)
    ]


def allow_list(pins: Sequence[Pin]) -> Callable[[Card], bool]:
    """The test of whether every pin allows a card of this node."""
    mine = node_names(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), socket.gethostname())
    lists = [ids_for_node(pin, mine) for pin in pins]
    return lambda card: all(any(names(each, card) for each in ids) for ids in lists)


def not_assigned(needed: float, reserved: int) -> Finding:
    return Finding(
        "not-assigned",
        f"this process needs {needed:g} GPU, and Ray reserved {reserved} for it.",
        "run it in a task, actor or trial that holds a GPU (num_gpus=1), or set gpus_per_worker=0.",
    )


def take_seats(machine: Machine, order: Order) -> tuple[list[Seat], list[Fault]]:
    """This worker's cards, and what is wrong with their assignment."""
    ray_ids, pins = [str(each) for each in ray.get_gpu_ids()], order.pins
    if len(ray_ids) < math.ceil(order.gpus):
        return [], [fault_at(not_assigned(order.gpus, len(ray_ids)), machine.host, [])]
    visible, granted = visible_entries(), raylet_entries()
    if granted and not is_clean(granted[: len(machine.cards) or None]):
        error = bad_mask(",".join(granted), "Ray and CUDA read the mask that this node was started with differently")
        return [], [fault_at(error.findings[0], machine.host, [])]
    ours, seen = set(ray_ids), set(visible or ())
    widened = not seen <= set(granted or seen) or (order.alone and seen != ours and _NO_MASK not in os.environ)
    if widened or (visible is not None and not ours <= seen):
        return [], [fault_at(_changed_mask(visible, ray_ids), machine.host, [])]
    seats = [
        Seat(each, int(each) if visible is None else visible.index(each), card)
        for each, card in zip(ray_ids, cards_of(machine, ray_ids, ask_cuda=bool(pins)), strict=True)
    ]
    seats.sort(key=lambda seat: seat.ordinal)
    allows = allow_list(pins)
    finding = Finding(
        "forbidden-device",
        "Ray assigned a card that device_ids does not allow. CUDA was not started on it.",
        "start Ray with only the allowed cards (raygpu.init(device_ids=...)), or raise max_retries.",
    )
    faults = [fault_at(finding, machine.host, [seat]) for seat in seats if not allows(seat.card)]
    if pins and not faults and seen != ours:
        in_sight = machine.cards if visible is None else cards_of(machine, visible)
        if not all(map(allows, in_sight)):  # not sure, as another rank may have been given that card
            faults = [replace(fault_at(_changed_mask(visible, ray_ids), machine.host, []), sure=False)]
    return seats, faults


def _changed_mask(visible: Sequence[str] | None, ray_ids: Sequence[str]) -> Finding:
    mask = "no mask" if visible is None else f"{MASK}={reprlib.repr(','.join(visible))}"
    fix = f"do not set {MASK} in worker code, or in modules that it imports; name the cards in device_ids."
    found = f"Ray assigned {','.join(ray_ids)}, and the worker has {mask}."
    return Finding("bad-mask", found, f"unset {_NO_MASK}." if _NO_MASK in os.environ else fix)
