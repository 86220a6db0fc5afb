"""The mask of the script's own process under `raygpu run`, which hides the cards that the flags rule out."""

from __future__ import annotations

import contextlib
import os
import re

from raygpu._core.limits import Excluded, allows, ids_for_node
from raygpu._devices import environment, libcuda, uuid_mask
from raygpu._devices.idle import Claims
from raygpu._devices.ids import Ids
from raygpu._devices.machine import Machine, mask_for, names
from raygpu._devices.mask import MASK, ORDER
from raygpu._devices.nvml import Card
from raygpu._driver.context import driver
from raygpu.errors import RayGpuError
from raygpu.spec import GpuSpec

_NODE_ID = re.compile("[0-9a-fA-F]{56}")


def narrow(spec: GpuSpec) -> None:
    """Set the mask, and keep the script from changing it. What is wrong with the ids is said when Ray starts."""
    if spec.device_ids is None and spec.exclude_device_ids is None:
        return
    driver.flags.inherited = {name: os.environ.get(name) for name in (MASK, ORDER)}
    machine = Machine.here(os.environ.get(MASK), spec.check_timeout_s)
    with contextlib.suppress(RayGpuError):
        cards = _allowed(machine, spec)
        if cards is not None and spec.device_ids == "idle":
            driver.flags.on_claim = lambda claimed: _show_idle(machine, cards, claimed)
            _show_idle(machine, cards, ())
        elif cards is not None:
            _show(machine, cards)

    def refuse(name: str, value: str | None, writer: str) -> bool:
        flag = "exclude_device_ids" if spec.device_ids is None else "device_ids"
        driver.flags.overrode(flag, f"it sets {name}={value!r}" if value is not None else f"it unsets {name}")
        return False

    environment.watch((MASK, ORDER), refuse)


def _allowed(machine: Machine, spec: GpuSpec) -> list[Card] | None:
    """None where that cannot be known."""
    device_ids, excluded = spec.device_ids, spec.exclude_device_ids or ()
    mine = machine.own_names([name for each in (device_ids, excluded) if isinstance(each, dict) for name in each])
    if device_ids is None or device_ids == "idle":
        cards = machine.granted()
    else:
        ids = ids_for_node(device_ids, mine)
        if not ids and isinstance(device_ids, dict) and any(map(_NODE_ID.fullmatch, device_ids)):
            return None  # only the cluster knows this machine's node id
        offered = machine.on_offer(ids)
        cards = [card for each in ids for card in offered if names(each, card)]
    return [card for card in cards if allows([Excluded(excluded)], mine, card)] if machine.cards else None


def _show_idle(machine: Machine, cards: list[Card], claimed: Ids) -> None:
    """The run's own cards come first, so that "cuda" means one of them. The script holds no claim between runs."""
    if libcuda.initialised_uuids() is None:
        claims = Claims()
        others = claims.take([card for card in cards if card.id not in claimed], own_pids=[os.getpid()])[0]
        claims.release()
        _show(machine, [card for card in cards if card.id in claimed] + others)


def _show(machine: Machine, cards: list[Card]) -> None:
    environment.set_variables(mask_for(cards, machine))
    uuid_mask.bind({str(card.index): card.uuid for card in cards}, machine)
