"""Which cards Ray gave this process, and whether it may use them. No CUDA call is made here."""

from __future__ import annotations

import functools
import math
import os
import reprlib
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import ray

from raygpu._check import diagnosis, numbering, probe, selection
from raygpu._check.examine import fault_at
from raygpu._check.order import Fault, Limit, Order, Seat, allows, node_names
from raygpu._devices import idle, libcuda, nvml, uuid_mask
from raygpu._devices.machine import Machine
from raygpu._devices.mask import HIP_MASK, MASK, bad_mask, is_clean
from raygpu._devices.nvml import Card
from raygpu.errors import Finding

_NO_MASK = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"  # for code that picks its card itself
_EXIT_WAIT_S = 3.0  # for the process of the card's previous task to end


def visible_entries() -> list[str] | None:
    mask = os.environ.get(HIP_MASK, os.environ.get(MASK))
    return None if mask is None else mask.split(",")


def allow_list(limits: Sequence[Limit]) -> Callable[[Card], bool]:
    """The test of whether a card of this node may be used."""
    mine = node_names(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), socket.gethostname())
    return functools.partial(allows, limits, mine)


def not_assigned(needed: float, reserved: int) -> Finding:
    return Finding(
        "not-assigned",
        f"this process needs {needed:g} GPU, and Ray reserved {reserved} for it.",
        "run it in a task, actor or trial that holds a GPU (num_gpus=1), or set gpus_per_worker=0.",
    )


def take_seats(machine: Machine, order: Order) -> tuple[list[Seat], list[Fault]]:
    """This worker's cards, and what is wrong with their assignment. From here on its mask means those cards."""
    ray_ids, visible = [str(each) for each in ray.get_gpu_ids()], visible_entries()
    if finding := _why_no_seats(machine, order, ray_ids, visible):
        return [], [fault_at(finding, machine.host, [])]
    is_limited = bool(order.pins) or machine.mask is not None
    uuids = numbering.uuids_of_ray_ids(machine, ask_cuda=is_limited)
    uuid_mask.bind(uuids, machine)
    cards = numbering.cards_of(machine, ray_ids, uuids, ask_cuda=bool(order.pins))
    seats = [
        Seat(each, int(each) if visible is None else visible.index(each), card)
        for each, card in zip(ray_ids, cards, strict=True)
    ]
    seats.sort(key=lambda seat: seat.ordinal)
    is_allowed = allow_list(order.pins)
    forbidden = [seat for seat in seats if not is_allowed(seat.card) or machine.slurm_withholds(seat.card)]
    faults = [fault_at(_forbidden(order), machine.host, [seat]) for seat in forbidden]
    faults = faults or [fault_at(diagnosis.lost_card(), machine.host, [seat]) for seat in seats if seat.card.lost]
    if not faults and set(visible or ()) != set(ray_ids):
        # These faults are not sure, as the card may be another rank's.
        in_sight = (
            machine.cards if visible is None else numbering.cards_of(machine, visible, uuids, ask_cuda=is_limited)
        )
        if not all(map(is_allowed, in_sight)):
            faults = [replace(fault_at(_changed_mask(visible, ray_ids), machine.host, []), sure=False)]
        elif visible and (lost := [each for each, card in zip(visible, in_sight, strict=True) if card.lost]):
            faults = [replace(fault_at(diagnosis.lost_card(), machine.host, []), ray_ids=tuple(lost), sure=False)]
    if not faults and order.mailbox is None:
        return _in_plain_worker(machine, seats, order)
    return seats, faults


def _why_no_seats(machine: Machine, order: Order, ray_ids: list[str], visible: list[str] | None) -> Finding | None:
    if len(ray_ids) < math.ceil(order.gpus):
        return not_assigned(order.gpus, len(ray_ids))
    granted = numbering.raylet_entries()
    if granted is None and machine.grant == ():  # `ray start` in a Slurm job that has no GPU
        return diagnosis.why_no_gpu(machine)
    if granted and not is_clean(granted[: len(machine.cards) or None]):
        error = bad_mask(",".join(granted), "Ray and CUDA read the mask that this node was started with differently")
        return error.findings[0]
    ours, seen = set(ray_ids), set(visible or ())
    widened = not seen <= set(granted or seen) or (order.alone and seen != ours and _NO_MASK not in os.environ)
    return _changed_mask(visible, ray_ids) if widened or (visible is not None and not ours <= seen) else None


def _forbidden(order: Order) -> Finding:
    otherwise = "run the work through a wrapper, which places it" if order.mailbox is None else "raise max_retries"
    return Finding(
        "forbidden-device",
        "Ray assigned a card that this job may not use. CUDA was not started on it.",
        f"start Ray with only the allowed cards (raygpu.init(device_ids=...)), or {otherwise}.",
    )


def _in_plain_worker(machine: Machine, seats: list[Seat], order: Order) -> tuple[list[Seat], list[Fault]]:
    """raygpu did not place this process, and Ray may have used it for other tasks before."""
    tied = libcuda.initialised_uuids()
    whole = [seat for seat in seats if seat.card.index is not None and seat.card.uuid and not seat.card.mig]
    if tied and (strays := [seat for seat in whole if seat.card.uuid not in tied]):
        finding = Finding(
            "forbidden-device",
            "earlier work in this process started CUDA on other cards, so it cannot reach the one that Ray assigned.",
            "give each GPU task a process of its own (max_calls=1), which is Ray's default.",
        )
        return seats, [fault_at(finding, machine.host, strays)]
    if tied:
        seats = [replace(seat, ordinal=tied.index(str(seat.card.uuid))) if seat in whole else seat for seat in seats]
    if selection.of_job().device_ids == "idle" and not probe.is_started():
        return seats, [fault_at(_forbidden(order), machine.host, [s]) for s in seats if _is_a_strangers(s.card)]
    return seats, []


def _is_a_strangers(card: Card) -> bool:
    """Tasks may share a card. So once this job has had it, only a process that is plainly not Ray's counts."""
    deadline = time.monotonic() + _EXIT_WAIT_S
    while idle.why_busy(card, [os.getpid()]):
        maybe_ours = [each.pid for each in card.holders if (each.command or "ray::").startswith("ray::")]
        if selection.was_idle(card) and not (card.holders and idle.why_busy(card, [os.getpid(), *maybe_ours])):
            break
        if time.monotonic() > deadline:
            return True
        time.sleep(_EXIT_WAIT_S / 10)
        card = nvml.refreshed(card)
    selection.note_idle(card)
    return False


def _changed_mask(visible: Sequence[str] | None, ray_ids: Sequence[str]) -> Finding:
    mask = "no mask" if visible is None else f"{MASK}={reprlib.repr(','.join(visible))}"
    fix = f"do not set {MASK} in worker code, or in modules that it imports; name the cards in device_ids."
    found = f"Ray assigned {','.join(ray_ids)}, and the worker has {mask}."
    return Finding("bad-mask", found, f"unset {_NO_MASK}." if _NO_MASK in os.environ else fix)
