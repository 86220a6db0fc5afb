"""One `.remote()` or `placement_group()` that asks for a GPU, and the news of it. A worker can import this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol

from raygpu._core.capacity import Request

MOST_MOVES = 50
"""The retries or restarts that Ray is given beyond the user's own, for processes that end before the code begins."""


@dataclass(frozen=True)
class Call:
    key: str
    kind: Literal["task", "actor", "group"]
    name: str
    request: Request
    retries: int = 0
    """The user's max_retries or max_restarts. -1 has no limit."""
    is_in_group: bool = False
    """A placement group fixes its cards, so it can neither be steered nor moved."""
    is_detached: bool = False

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True)
class Queued:
    """Its arguments are ready. With a ticket, Ray holds it back until its key is answered."""

    call: Call
    has_ticket: bool = True


@dataclass(frozen=True)
class Arrived:
    """A process has got the call, and waits under `token` for a plan, for `MOVE` or for an error."""

    call: Call
    token: str
    node_id: str
    worker_id: str
    pid: int
    ray_ids: tuple[str, ...]
    needs_fresh_process: bool = False
    """Earlier work in the process has started CUDA on other cards."""
    moves: int = 0
    """How many earlier processes have ended before the call's code began."""
    has_failed: bool = False
    """It has had its plan, and failed the check."""


@dataclass(frozen=True)
class Gone:
    """It has ended, died or been cancelled."""

    key: str
    has_crashed: bool = False
    """An actor that has no restart left has died."""


CallEvent = Queued | Arrived | Gone
MOVE = "move"
"""The answer that has a process end itself, so that Ray places its call again."""


class TaskMailbox(Protocol):
    """Where calls wait for their answers."""

    def answer(self, token: str, value: object = None) -> None: ...
    def cancel(self, key: str) -> None: ...
