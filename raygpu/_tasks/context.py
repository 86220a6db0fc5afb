"""What one process of a guarded job knows about the guard."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raygpu._core.tasks.calls import Call


@dataclass(frozen=True)
class GuardedJob:
    id: str
    check: str
    is_limited: bool
    """Whether the cluster may own cards that the job must not use."""
    variables: dict[str, str] = field(default_factory=dict)
    """For each worker's environment. In a runtime_env they would cost every new process half a second."""
    fetch: str = ""
    """The Python that brings raygpu's code to a process."""


@dataclass
class TaskContext:
    job: GuardedJob | None = None
    guards_next_job: bool = False
    """Under `raygpu run`."""
    open_mailbox: Callable[[], Any] | None = None
    """In the driver, which need not ask for it."""
    starting: threading.RLock = field(default_factory=threading.RLock)
    told: set[str] = field(default_factory=set)
    tickets: dict[Any, deque[Any]] = field(default_factory=dict)
    """By request, the latest that this process has drawn."""
    steers: tuple[bool, float] = False, 0
    """Whether the job has come to avoid a card, and until when that answer holds."""
    actors: dict[str, Call] = field(default_factory=dict)
    """By id, the guarded actors that this process has made."""
    is_in_call: bool = False
    """This process's latest check was for a guarded task or actor."""
    may_retry: tuple[str | None, Any] = None, ()
    """A task's id, and the errors for which Ray may run it again."""


context = TaskContext()
