"""What a session needs from the world outside. `_placement` provides it on Ray, and the tests without."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from raygpu._core.capacity import Node, Request
from raygpu._core.events import Check, Fault, NodeReading
from raygpu._core.limits import Limit
from raygpu._core.plan import CheckSettings, Plan
from raygpu._core.policy import Avoided, CardKey
from raygpu._devices.nvml import Card
from raygpu.errors import Finding

Group = Any
"""A placement group."""


class Placer(Protocol):
    """Gets placement groups on usable cards. No call waits for a busy card."""

    @property
    def in_use(self) -> bool: ...

    @property
    def is_steering(self) -> bool: ...

    def ask(self, request: Request, *, poll: bool = True) -> None: ...

    def expect(self, requests: Counter[Request]) -> None:
        """These wait for a card, and will be asked for later. They count as unmet, and an autoscaler hears of them."""

    def is_blocked(self, request: Request) -> bool:
        """For a request that names its card: whether other work has kept it from there for a while."""

    def withdraw(self, request: Request) -> None: ...

    def poll(self) -> None: ...

    def unmet(self) -> list[Request]: ...

    def is_ready(self, request: Request) -> bool: ...

    def needs_steering(self, request: Request) -> bool: ...

    def is_coming(self, request: Request) -> bool:
        """Whether a steered group is likely within seconds."""

    def take(self, request: Request) -> Group: ...

    def hand_over(self, request: Request) -> Group:
        """`take`, for a group that is the user's to remove."""

    def give_back(self, group: Group, *, rest_s: float = 0, reuse: bool = False) -> None: ...

    def close(self, *, keep_lent: bool = False) -> None: ...


class Decoys(Protocol):
    """Hold what is free of the cards that are off limits, so that Ray has to place a task or actor on another."""

    def are_needed(self, request: Request) -> bool: ...
    def free_gpus(self) -> dict[str, float]:
        """By node id. It lags the truth by a moment."""

    def free_for(self, request: Request) -> float:
        """The same, in all, on the nodes that could take a request."""

    def lay(self, request: Request) -> dict[CardKey, float]:
        """Returns what is free of the usable cards. That is held too, until `inheriting` is over."""

    def inheriting(self, shares: Sequence[Mapping[CardKey, float]]) -> AbstractContextManager[None]:
        """Around the ending of processes that hold these shares. What is off limits of them stays held."""

    def lift(self) -> None: ...
    def others_wait(self) -> bool:
        """Whether another pinned job is waiting for cards."""


class Retest(Protocol):
    """A kernel in a fresh process on each card of some workers."""

    def faults(self) -> list[tuple[str, Fault]] | None:
        """Each with its node's id, or None while the kernels run. A node that does not answer gives none."""


class Cluster(Protocol):
    """The cards that a run may use."""

    @property
    def placer(self) -> Placer: ...

    @property
    def decoys(self) -> Decoys: ...
    @property
    def limits(self) -> tuple[Limit, ...]: ...
    @property
    def named_limits(self) -> tuple[Limit, ...]:
        """Without the cards that "idle" has claimed."""

    @property
    def causes(self) -> list[Finding]:
        """Why cards and nodes are being avoided."""

    @property
    def avoided(self) -> Avoided: ...

    @property
    def driver(self) -> tuple[str, int]:
        """The node id and pid of this process."""

    @property
    def is_idle(self) -> bool:
        """Whether the run has device_ids="idle"."""

    def card_count(self, request: Request) -> int: ...
    def is_usable(self, card: CardKey, request: Request) -> bool: ...
    def is_avoided(self, card: CardKey) -> bool: ...
    def fits_in_ray(self, request: Request) -> bool:
        """On any card, whether the run may use it or not."""

    def is_queued_in_ray(self, request: Request) -> bool:
        """Whether some task or actor waits there for as much of a GPU."""

    def own_process(self, node_id: str, pid: int) -> None:
        """Ray keeps a task's process for later work. Its context does not make a card a stranger's."""

    def give_up_claims(self) -> None: ...

    def offer(self, request: Request) -> tuple[list[Node], dict[CardKey, tuple[str, Card]]]:
        """All the nodes; and the cards that a request may use, each with its host, as they were first seen."""

    def watch(self, cards: Mapping[CardKey, Card]) -> list[NodeReading]:
        """Have these cards read now and then. Returns the readings that have come in."""

    def keep_off(self, cards: Mapping[CardKey, str]) -> None:
        """Place nothing on these cards, for these reasons, until the next call. They still count as the run's."""

    def follow_idle(self, request: Request, copies: int | None) -> None:
        """Claim cards that have come free, as far as `copies` of a request could use them."""

    def admit(self, request: Request, copies: int | None, *, wait: bool = True) -> None:
        """Raise if a request can never fit. `copies` of it are to run at once; None if that is unlimited.

        `wait` is for idle cards.
        """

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

    def fits_with(self, request: Request, cards: Collection[CardKey], nodes: Collection[str]) -> bool:
        """Whether the request would fit if these were readmitted."""

    def readmit(self, cards: Collection[CardKey], nodes: Collection[str]) -> None:
        """Stop avoiding these."""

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
