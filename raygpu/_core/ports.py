"""What a session needs from the world outside. `_placement` provides it on Ray, and the tests without."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from raygpu._core.capacity import Request
from raygpu._core.events import Check, Fault
from raygpu._core.limits import Limit
from raygpu._core.plan import CheckSettings, Plan
from raygpu._core.policy import CardKey
from raygpu.errors import Finding

Group = Any
"""A placement group."""


class Placer(Protocol):
    """Gets placement groups on usable cards. No call waits for a busy card."""

    @property
    def in_use(self) -> bool: ...

    @property
    def is_steering(self) -> bool: ...

    def ask(self, request: Request) -> None: ...

    def withdraw(self, request: Request) -> None: ...

    def poll(self) -> None: ...

    def unmet(self) -> list[Request]: ...

    def is_ready(self, request: Request) -> bool: ...

    def take(self, request: Request) -> Group: ...

    def give_back(self, group: Group, *, rest_s: float = 0, reuse: bool = False) -> None: ...

    def close(self, *, keep_lent: bool = False) -> None: ...


class Retest(Protocol):
    """A kernel in a fresh process on each card of some workers."""

    def faults(self) -> list[tuple[str, Fault]] | None:
        """Each with its node's id, or None while the kernels run. A node that does not answer gives none."""


class Cluster(Protocol):
    """The cards that a run may use."""

    @property
    def placer(self) -> Placer: ...

    @property
    def limits(self) -> tuple[Limit, ...]: ...

    @property
    def causes(self) -> list[Finding]:
        """Why cards and nodes are being avoided."""

    def admit(self, request: Request, copies: int | None) -> None:
        """Raise if a request can never fit. `copies` of it are to run at once; None if that is unlimited."""

    def must_grow_for(self, request: Request) -> bool: ...

    def share(self, request: Request, await_card: Callable[[Request], None]) -> float:
        """What gpus_per_worker="auto" comes to on the cards of this request. It is worked out once for a model."""

    def cap(self, request: Request) -> int | None:
        """The memory that goes with that share."""

    def claim_all(self, request: Request) -> None:
        """With device_ids="idle", take every card that suits."""

    def room_for(self, request: Request) -> int:
        """How many of the request's one bundle fit."""

    def fits_without(self, request: Request, cards: Collection[CardKey], nodes: Collection[str]) -> bool: ...

    def avoid(self, cards: Collection[CardKey], nodes: Collection[str], causes: Collection[Finding]) -> None: ...

    def has_cards(self, request: Request) -> bool: ...

    def card_fails(self, group: Group, plan: Plan) -> bool:
        """Check a group's one card, and avoid it if it fails."""

    def retest(self, workers: Sequence[Check], settings: CheckSettings, *, spare_full_cards: bool) -> Retest: ...

    def end(self, workers: Sequence[Check]) -> None:
        """Kill these processes, whatever they are stuck in."""

    def stacks(self, workers: Sequence[Check]) -> list[tuple[str, ...]]:
        """The Python stacks of workers that cannot tell them, as a hung call holds the GIL."""

    def description(self, request: Request) -> str: ...

    def shortage(self, request: Request) -> str:
        """Why a request is waiting."""

    def verify_limits(self) -> None:
        """Raise `unknown-device`, which on a cluster that had no card at the start can be known only later."""

    def refuse_deadlock(self, waiting: Sequence[tuple[Group, Request]]) -> None:
        """Raise if trials that hold these groups, and wait for trainers with these requests, can never go on."""


class Clock:
    monotonic, time, sleep = staticmethod(time.monotonic), staticmethod(time.time), staticmethod(time.sleep)
