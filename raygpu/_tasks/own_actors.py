"""Ending guarded actors, which only a process that knows their handles can do.

Ray has been given spare restarts, and would restart an actor that has none of the user's left. A caller waits one
second to hear whether an actor is dead, so such an actor is killed at once.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time

from raygpu._core.events import FROM_WORKERS
from raygpu._core.tasks.calls import Call, Gone
from raygpu._ray import private, store
from raygpu._ray.task_mailbox import TaskMailbox
from raygpu._tasks import to_driver
from raygpu._tasks.context import context

POLL_S = 0.2


def add(call: Call, actor_id: str) -> None:
    context.actors[actor_id] = call
    if context.open_mailbox is None:  # the driver has a thread already
        _watch()


@functools.cache
def _watch() -> None:
    def run() -> None:
        while True:
            time.sleep(POLL_S)
            with contextlib.suppress(Exception):
                poll()

    threading.Thread(target=run, name="raygpu-actors", daemon=True).start()


def poll() -> None:
    if not context.actors:
        return
    refused, restarts = store.keys(to_driver.name("refused")), private.restarting_actors()
    oldest = next(iter(context.actors))
    context.actors[oldest] = context.actors.pop(oldest)
    if private.is_dead(oldest):
        del context.actors[oldest]
    for actor_id, call in list(context.actors.items()):
        if actor_id in restarts and 0 <= call.retries < restarts[actor_id] - (store.get(f"moves/{call.key}") or 0):
            TaskMailbox(to_driver.name("mailbox")).post(FROM_WORKERS, Gone(call.key, has_crashed=True))
        elif call.key not in refused:
            continue
        private.kill_actor(actor_id)
        del context.actors[actor_id]
