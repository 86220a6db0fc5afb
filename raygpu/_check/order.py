"""The plain data that travels between a run and its workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from raygpu._devices.ids import Ids
from raygpu._devices.machine import names
from raygpu._devices.nvml import Card
from raygpu.errors import Finding

if TYPE_CHECKING:
    from raygpu._check.mailbox import Mailbox

Mode = Literal["worker", "subprocess", "off"]
Pin = Ids | dict[str, Ids]
"""An allow-list: for every node, or by node."""


@dataclass(frozen=True)
class Excluded:
    """Cards to stay off."""

    ids: Pin


Limit = Pin | Excluded


@dataclass(frozen=True)
class Needs:
    """What a card must offer, and how long to wait for it."""

    memory: int | None = None
    cap: int | None = None
    memory_wait_s: float = 0
    timeout_s: float = 120


@dataclass(frozen=True)
class Order:
    """What one worker is to verify. With no GPUs, it is to hide the cards."""

    gpus: float
    mode: Mode = "worker"
    pins: tuple[Limit, ...] = ()
    needs: Needs = Needs()
    isolate: bool = False
    """Try each card in a child first: when CUDA fails to start, it does not say which card is to blame."""
    watch_use: bool = False
    mailbox: Mailbox | None = None
    key: str = ""
    role: str = ""
    by_default: bool = False
    """Nobody asked for these GPUs: they are raygpu's default."""
    alone: bool = False
    """Ray shows this worker its own cards only, and it takes the first. Ranks of a group see each other's too."""


@dataclass(frozen=True)
class Seat:
    """A card that Ray assigned: Ray's id for it, its place in the mask, and what NVML knows of it."""

    ray_id: str
    ordinal: int
    card: Card


@dataclass(frozen=True)
class Fault:
    finding: Finding
    ray_ids: tuple[str, ...] = ()
    """The cards that may be to blame."""
    sure: bool = True
    """False when CUDA saw other cards too, any of which may have been the cause."""


@dataclass(frozen=True)
class Outcome:
    """How far a worker's check has come. One that is left at "calling" hung or crashed."""

    key: str
    role: str
    node: str
    node_id: str
    pid: int
    state: Literal["calling", "waiting", "done"]
    start: float
    share: float = 1
    seats: tuple[Seat, ...] = ()
    sees_others: bool = False
    faults: tuple[Fault, ...] = ()
    note: str = ""
    check_s: float | None = None
    torch: str | None = None
    driver: str | None = None


@dataclass(frozen=True)
class Use:
    """What a worker has done with one card since its check."""

    used: Literal["yes", "no", "unknown"]
    peak: int | None = None


@dataclass(frozen=True)
class Usage:
    key: str
    role: str
    cards: tuple[Use, ...]
    final: bool
    conclusive: bool = True
    """False when the work was cut short, so that an untouched card proves nothing."""


@dataclass(frozen=True)
class VariableSet:
    """The user's code has set an environment variable to no effect."""

    key: str
    role: str
    name: str
    value: str | None


@dataclass(frozen=True)
class InnerTrainer:
    """A trial has begun to wait for a trainer that needs these bundles or, with none, has stopped waiting."""

    key: str
    bundles: tuple[dict[str, float], ...] = ()


Message = Outcome | Usage | VariableSet | InnerTrainer


def ids_for_node(pin: Pin, node_names: Sequence[str]) -> Ids:
    """A node's part of an allow-list. `node_names` go from the most specific to the least."""
    if not isinstance(pin, dict):
        return pin
    by_name = {name.lower(): ids for name, ids in pin.items()}
    return next((by_name[name.lower()] for name in node_names if name.lower() in by_name), ())


def names_node(name: str, node_names: Sequence[str]) -> bool:
    """Whether a key of a mapping means the node that goes by `node_names`."""
    return bool(ids_for_node({name: (0,)}, node_names))


def node_names(node_id: str, ip: str, host: str) -> tuple[str, ...]:
    return node_id, ip, host, host.partition(".")[0]


def allows(limits: Sequence[Limit], node_names: Sequence[str], card: Card) -> bool:
    """Whether a card of this node is on every allow-list, and on no list of exclusions."""

    def is_listed(pin: Pin) -> bool:
        return any(names(each, card) for each in ids_for_node(pin, node_names))

    return all(not is_listed(each.ids) if isinstance(each, Excluded) else is_listed(each) for each in limits)
