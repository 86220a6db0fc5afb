"""How any process of a job reaches its driver, which until then only looks into Ray's store now and then."""

from __future__ import annotations

import os
import pickle
import time
from dataclasses import asdict
from typing import Any

import ray

from raygpu._core.events import FROM_WORKERS
from raygpu._core.tasks.messages import Process
from raygpu._ray import store
from raygpu._ray.mailbox import Mailbox, first_done
from raygpu._tasks.context import context
from raygpu.errors import Finding

MESSAGES, INSTRUCTIONS, CLOSED = "messages/", "instructions", "closed"
"""Keys in Ray's store."""
WANTS_MAILBOX, STARTED_CUDA = "wants-mailbox", "started-cuda"
_OPEN_S, _REPLACE_S = 30.0, 3.0
_LOADED_AT = time.time()


def mailbox_name() -> str:
    return f"mailbox/{ray.get_runtime_context().get_job_id()}"


def this_process() -> Process:
    return Process(ray.get_runtime_context().get_node_id(), os.getpid(), _LOADED_AT)


def tell(topic: str, content: Any = True) -> None:
    """The driver heeds each topic once."""
    if topic not in context.told:
        context.told.add(topic)
        store.put(MESSAGES + topic, content)


def warn(finding: Finding) -> None:
    tell(finding.code, asdict(finding))


def unguarded(what: str, why: str) -> None:
    tell(what, f"{what} is not guarded, as {why}. Its GPUs are neither checked nor kept to device_ids.")


def mailbox(wait_s: float = 0) -> Mailbox | None:
    """None once the driver has gone, as a detached actor may find."""
    deadline = time.monotonic() + wait_s
    while context.mailbox is None:
        try:
            context.mailbox = Mailbox(mailbox_name(), is_creator=False)
        except ValueError:
            if time.monotonic() >= deadline or store.get(CLOSED):
                break
            time.sleep(0.05)
    found: Mailbox | None = context.mailbox
    return found


def open_mailbox() -> Mailbox | None:
    """The driver starts the mailbox when the job first asks for a GPU."""
    if context.open_mailbox:
        context.open_mailbox()
    if (found := mailbox()) or WANTS_MAILBOX in context.told:
        return found
    tell(WANTS_MAILBOX)
    return mailbox(_OPEN_S)


def ask(event: object, token: str) -> Any:
    """Post, and wait for the answer under a token. None if the driver has gone."""
    while found := mailbox():
        found.post_without_waiting(FROM_WORKERS, event)
        try:
            return pickle.loads(first_done([found.answer_to(token)]))
        except ray.exceptions.RayError:
            context.mailbox = None
            mailbox(_REPLACE_S)
    return None
