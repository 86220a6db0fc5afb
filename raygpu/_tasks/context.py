"""What one process of a guarded job knows about the guard."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raygpu._core.tasks.calls import Call


@dataclass(frozen=True)
class GuardedJob:
    check: str
    is_limited: bool
    """Whether the cluster may own cards that the job must not use."""


@dataclass
class TaskContext:
    job: GuardedJob | None = None
    guards_next_job: bool = False
    """Under `raygpu run`."""
    open_desk: Callable[[], Any] | None = None
    """In the driver, which need not ask for it."""
    told: set[str] = field(default_factory=set)
    actors: dict[str, Call] = field(default_factory=dict)
    """By id, the guarded actors that this process has made."""
    is_in_call: bool = False
    """This process's latest check was for a guarded task or actor."""
    may_retry: tuple[str | None, Any] = None, ()
    """A task's id, and the errors for which Ray may run it again."""


context = TaskContext()
