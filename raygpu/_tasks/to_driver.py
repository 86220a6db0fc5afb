"""How any process of a job reaches its driver, which until then only looks into Ray's store now and then."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import ray

from raygpu._ray import store
from raygpu._tasks.context import context
from raygpu.errors import Finding

if TYPE_CHECKING:
    from raygpu._ray.task_mailbox import TaskMailbox

WANTS_MAILBOX, STARTED_CUDA, DETACHED = "wants-mailbox", "started-cuda", "detached"
_MAILBOX_WAIT_S, _STEERS_S = 30.0, 0.5


def name(what: str) -> str:
    return f"{what}/{ray.get_runtime_context().get_job_id()}/"


def tell(topic: str, content: Any = True) -> None:
    """The driver heeds each topic once."""
    if topic not in context.told:
        context.told.add(topic)
        store.put(name("messages") + topic, content)


def warn(finding: Finding) -> None:
    tell(finding.code, asdict(finding))


def unguarded(what: str, why: str) -> None:
    tell(what, f"{what} is not guarded, as {why}. Its GPUs are neither checked nor kept to device_ids.")


def may_need_steering() -> bool:
    if context.job and not context.job.is_limited and not context.steers[0] and time.monotonic() > context.steers[1]:
        context.steers = bool(store.get(name("steers"))), time.monotonic() + _STEERS_S
    return bool(context.job and context.job.is_limited) or context.steers[0]


def mailbox() -> TaskMailbox | None:
    """None once the driver has gone, as a detached actor may find."""
    from raygpu._ray.task_mailbox import TaskMailbox

    if context.open_mailbox:
        opened: TaskMailbox = context.open_mailbox()
        return opened
    deadline = time.monotonic() + _MAILBOX_WAIT_S * (WANTS_MAILBOX not in context.told)
    while True:
        try:
            return TaskMailbox(name("mailbox"), TaskMailbox(name("mailbox")).actor)
        except ValueError:
            tell(WANTS_MAILBOX)
        if time.monotonic() > deadline or store.get(name("closed")):
            return None
        time.sleep(0.05)
