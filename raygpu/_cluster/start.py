"""Starting Ray so that it owns just the allowed cards, and putting the environment back afterwards."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import ray

from raygpu._check import diagnosis
from raygpu._check.order import Pin, ids_for_node, names_node
from raygpu._cluster import hooks, private
from raygpu._cluster.log import say
from raygpu._cluster.settings import ACCELERATOR, conflict, flags, refuse_mask_in
from raygpu._devices.environment import set_variables
from raygpu._devices.idle import Claims
from raygpu._devices.ids import DeviceIds, parse_device_ids
from raygpu._devices.machine import Machine, mask_for
from raygpu._devices.mask import MASK, is_clean, meaning
from raygpu._devices.nvml import Card
from raygpu.errors import Finding, error_for, fault, listed
from raygpu.spec import GpuSpec

_JOB_PIN = "RAYGPU_JOB_DEVICE_IDS"
_job_pins: dict[tuple[str, str], DeviceIds] = {}


def init(*, device_ids: object = None, **ray_init_arguments: Any) -> Any:
    """`ray.init`, with an allow-list that holds for every raygpu run until `ray.shutdown()`.

    A cluster that this call starts owns only those cards, and this process sees no others. The wrappers call
    this themselves when Ray is not running. Returns what `ray.init` does.
    """
    return start(GpuSpec(device_ids=device_ids).device_ids, ray_init_arguments)


def start(device_ids: DeviceIds | None, arguments: dict[str, Any], timeout_s: float | None = None) -> Any:
    """`timeout_s` is a run's check_timeout_s."""
    hooks.require(private.HOOKS)
    ray_init = getattr(ray.init, "raygpu_original", ray.init)  # under `raygpu run`, ray.init leads here
    from_flags = GpuSpec(**flags.values)
    if (flagged := from_flags.device_ids) is not None:
        if device_ids not in (None, flagged):
            flags.overrode("device_ids", f"device_ids={device_ids!r}")
        device_ids = None if flagged == "idle" else flagged  # idle cards are picked for each run
        if device_ids and arguments.get("num_gpus") is not None and not private.would_attach(arguments):
            flags.overrode("device_ids", f"ray.init has num_gpus={arguments.pop('num_gpus')}")
    refuse_mask_in(arguments.get("runtime_env"), "runtime_env")
    if str(arguments.get("address") or os.environ.get("RAY_ADDRESS")).startswith("ray://"):
        raise _client_error()
    if ray.is_initialized() and not arguments.get("ignore_reinit_error"):
        raise conflict(
            "Ray is already running, and its cards were fixed when it started.",
            "call ray.shutdown() first, or give device_ids to the wrapper, which can narrow a running cluster.",
        )
    if not ray.is_initialized() and not private.would_attach(arguments):
        with contextlib.ExitStack() as undoing:
            undoing.callback(set_variables(flags.inherited))
            machine = Machine.here(os.environ.get(MASK), timeout_s or from_flags.check_timeout_s)
            context = _start_cluster(machine, device_ids, arguments, ray_init, undoing)
            private.after_shutdown(undoing.pop_all().close)
            return context
    if device_ids is not None:  # for the runs that the job's own trials and tasks start
        own = dict(arguments.get("runtime_env") or {})
        variables = {**(own.get("env_vars") or {}), _JOB_PIN: json.dumps(device_ids)}
        arguments = {**arguments, "runtime_env": {**own, "env_vars": variables}}
    context = ray_init(**arguments)
    if device_ids is not None:
        _job_pins[job()] = device_ids
    return context


def ensure_running(spec: GpuSpec) -> None:
    """Start Ray for one run, unless it is running."""
    if ray.util.client.ray.is_connected():
        raise _client_error()
    hooks.require(private.HOOKS)
    if not ray.is_initialized():
        # Idle cards are picked for each run, and an attached cluster is narrowed for this run only.
        device_ids = None if spec.device_ids == "idle" or private.would_attach({}) else spec.device_ids
        start(device_ids, {}, spec.check_timeout_s)
    refuse_mask_in(ray.get_runtime_context().runtime_env, "the job's runtime_env")


def job_pin() -> DeviceIds | None:
    """The allow-list that `raygpu.init` was given for a cluster that it did not start."""
    inherited = os.environ.get(_JOB_PIN)
    return _job_pins.get(job(), parse_device_ids(json.loads(inherited)) if inherited else None)


def job() -> tuple[str, str]:
    """What tells this connection to Ray from an earlier or later one."""
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _client_error() -> Exception:
    return hooks.unsupported(
        "Ray Client (ray://) runs the driver's side remotely, out of raygpu's reach.",
        "run the script on the cluster, with `ray job submit`.",
    )


def _start_cluster(
    machine: Machine,
    device_ids: DeviceIds | None,
    arguments: dict[str, Any],
    ray_init: Callable[..., Any],
    undoing: contextlib.ExitStack,
) -> Any:
    claims = Claims()
    undoing.callback(claims.release)
    cards = machine.granted()
    pinned = device_ids is not None and bool(cards)
    if device_ids == "idle" and cards:
        cards = _idle(machine, cards, claims, arguments.get("num_gpus"))
    elif device_ids not in (None, "idle") and cards:
        cards = _local_cards(machine, device_ids)
    cards = [card for card in cards if not card.lost]
    undoing.callback(set_variables(mask_for(cards, machine) if pinned else _repaired(machine, cards)))
    with private.first_card_is(cards[0].name if cards else None):
        context = ray_init(**_advertising(arguments, machine, cards, pinned))
    if device_ids is not None and not pinned:  # NVML shows no card: the run will say why, or go by Ray's ids
        _job_pins[job()] = device_ids
    return context


def _local_cards(machine: Machine, pin: Pin) -> list[Card]:
    """The cards that an allow-list names on a machine that is to be a cluster by itself."""
    mine = machine.own_names(pin if isinstance(pin, dict) else ())
    if isinstance(pin, dict) and (others := [name for name in pin if not names_node(name, mine)]):
        raise fault(
            "unknown-device",
            f"device_ids names node {listed(list(map(repr, others)))}, and Ray is starting on {machine.host} alone.",
            "attach to the cluster first, with raygpu.init(address=...) or RAY_ADDRESS.",
        )
    ids = ids_for_node(pin, mine)
    cards = machine.select(ids, machine.on_offer(ids))
    if lost := [card for card in cards if card.lost]:
        template = diagnosis.lost_card()
        raise error_for([Finding(template.code, template.found, template.fix, machine.host, card.id) for card in lost])
    return cards


def _idle(machine: Machine, cards: list[Card], claims: Claims, most: int | None) -> list[Card]:
    taken, reasons = claims.take(cards, most, [os.getpid()])
    if not taken:
        raise fault(
            "insufficient-resources", f"no card is idle: {'; '.join(reasons)}.", "wait, or name cards to share."
        )
    say(idle_text(machine, taken, reasons))
    return taken


def idle_text(machine: Machine, taken: list[Card], reasons: list[str]) -> str:
    passed_over = f" Passed over {listed(reasons, 16, '; ')}." if reasons else ""
    return f"idle on {machine.host}: took {machine.listing(taken)}.{passed_over}"


def _repaired(machine: Machine, cards: list[Card]) -> Mapping[str, str | None]:
    """The mask that was meant, where Ray and CUDA would disagree on the one that was written."""
    mask, meant = machine.mask, meaning(machine.mask)
    if any(card.lost for card in machine.cards):  # CUDA skips a lost card, which shifts every later number
        return mask_for(cards, machine)
    if not mask or is_clean(mask.split(",")):
        return {}
    entries = [str(each) for each in meant or ()]
    repaired = (
        None if meant is None else ",".join(entries) if is_clean(entries) else ",".join(c.uuid or "" for c in cards)
    )
    taken_as = "unset" if repaired is None else repr(repaired)
    say(f"Ray and CUDA would read {MASK}={mask!r} differently; taking it as {taken_as}.")
    return {MASK: repaired}


def _advertising(arguments: dict[str, Any], machine: Machine, cards: list[Card], pinned: bool) -> dict[str, Any]:
    """`ray.init`'s arguments, with what Ray would count or name wrongly put right."""
    arguments = dict(arguments)
    if pinned and (arguments.get("num_gpus") or 0) > len(cards):
        raise conflict(
            f"num_gpus={arguments['num_gpus']}, but device_ids allows {machine.listing(cards)}.", "leave num_gpus out."
        )
    if arguments.get("num_gpus") is None and any(card.index is None for card in cards):
        arguments["num_gpus"] = len(cards)  # Ray counts whole cards, not MIG slices
    if machine.is_mixed:  # Ray advertises one model
        models = {f"{ACCELERATOR}{private.accelerator_type(card.name)}": 1 for card in cards if card.name}
        arguments["resources"] = {**models, **(arguments.get("resources") or {})}
    return arguments
