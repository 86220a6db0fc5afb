"""Who places and judges an algorithm's remote learners and env runners.

This base is for a Tune trial, whose group is already placed and whose checks the sweep's driver judges.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from raygpu._check import worker
from raygpu._check.order import Order, Outcome, Seat


@dataclass(frozen=True)
class Post:
    """One attempt to start processes that stand or fall together."""

    order: Order
    group: Any = None
    request: Any = None


class Crew:
    def __init__(self) -> None:
        self.seats: tuple[Seat, ...] = worker.current.seats if worker.current else ()
        """The cards of the algorithm's own process."""

    def post(self, role: str, bundle: Mapping[str, float], count: int = 1) -> Post:
        """Find a place for `count` processes."""
        assert worker.current
        return Post(replace(worker.current.order, gpus=bundle["GPU"], role=role, by_default=False))

    def on_cpu(self, role: str) -> Order:
        """The order for a process that is to see no card."""
        assert worker.current
        return replace(worker.current.order, gpus=0, role=role, by_default=False)

    def hear(self, verdicts: Sequence[Outcome]) -> None:
        """Outcomes that came straight from a role's process, in case the mailbox has lost them."""
        worker.verdicts.extend(verdicts)

    def troubled(self, post: Post) -> bool:
        """Whether a check has failed that is yet to be judged."""
        return False

    def watching(self, post: Post) -> AbstractContextManager[None]:
        """For a call that blocks until the processes have started: end them if one is stuck in its check."""
        return nullcontext()

    def must_retry(self, post: Post, *, passed: bool | None) -> bool:
        """Judge a start. `passed` is None when a process died, which may have nothing to do with its check."""
        if passed is False:
            raise worker.CheckFailed
        return False

    def catch_up(self) -> None:
        """Take in what has been posted since the last look."""

    def trained(self) -> None:
        """An iteration has ended."""

    def noting_errors(self) -> AbstractContextManager[None]:
        """For a call of the user's: if it is the last, and fails, then so has the run."""
        return nullcontext()

    def close(self) -> None:
        """The algorithm has stopped."""
