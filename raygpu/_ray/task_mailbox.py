"""The mailbox of a job's tasks and actors. Unlike a run's, it also keeps them waiting until the session answers.

A *ticket* is the future of such an answer. Given to a call as an argument, it keeps the call out of Ray's queue,
though `.remote()` has long returned.
"""

from __future__ import annotations

import contextlib
import math
import pickle
import time
from concurrent import futures
from typing import Any

import ray

from raygpu._core.tasks.calls import Gone
from raygpu._ray import store, task_mailbox_actor
from raygpu._ray.mailbox import on_node
from raygpu._ray.store import NAMESPACE

_ANSWER_S = 10.0
_WAKE_S = 0.2  # Ray cancels a task with an exception, which a waiting thread does not notice
_MOST_WAITING = 1_000_000


class TaskMailbox:
    """Ray restarts its actor and repeats the calls that it had, so those who wait go on waiting."""

    losses = 0

    def __init__(self, name: str, actor: Any = None) -> None:
        self._name, self._actor = name, actor
        self.wait_s = 0.0
        """How long `drain` waits for messages."""

    @classmethod
    def create(cls, name: str) -> TaskMailbox:
        options = {"max_restarts": -1, "max_task_retries": -1, "max_concurrency": _MOST_WAITING}
        here = on_node(ray.get_runtime_context().get_node_id())
        return cls(
            name,
            ray.remote(task_mailbox_actor.actor_class())
            .options(name=name, namespace=NAMESPACE, **options, **here)
            .remote(),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskMailbox, (self._name,)

    @property
    def actor(self) -> Any:
        """Raises ValueError once the job's driver has closed it."""
        return self._actor or ray.get_actor(self._name, NAMESPACE)

    # For workers.

    def post(self, topic: str, event: object) -> None:
        with contextlib.suppress(ValueError, ray.exceptions.RayError):
            _result(self.actor.post.remote(pickle.dumps(event)), _ANSWER_S)

    def ask(self, token: str, event: object) -> Any:
        """Post, and wait for the answer. None if nobody is there to give one."""
        try:
            return opened(_result(self.actor.ask.remote(token, pickle.dumps(event))))
        except (ValueError, ray.exceptions.RayActorError):
            return None

    # For the session.

    def drain(self, topic: str) -> list[tuple[float, Any]]:
        messages = ray.get(self.actor.drain.remote(self.wait_s))
        return [(arrived, pickle.loads(each) if isinstance(each, bytes) else Gone(each)) for arrived, each in messages]

    def wake(self) -> None:
        """End a `drain` that is waiting."""
        self.actor.post.remote("")

    def answer(self, token: str, value: object = None) -> None:
        self.actor.answer.remote(token, None if value is None else pickle.dumps(value))

    def answer_all(self, value: object = None) -> None:
        """Now and from now on."""
        ray.get(self.actor.answer_all.remote(None if value is None else pickle.dumps(value)))

    def cancel(self, key: str) -> None:
        self.actor.cancel.remote(key)
        store.put(self._name.replace("mailbox", "refused", 1) + key, True)  # an actor is ended by its owner

    def close(self) -> None:
        ray.kill(self.actor)


def _result(ref: Any, timeout_s: float = math.inf) -> Any:
    """`ray.get` would lend the task's CPU to another meanwhile, and warn in an async actor. None if time runs out."""
    future, deadline = ref.future(), time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        if futures.wait([future], _WAKE_S).done:
            return future.result()
    return None


def opened(answer: bytes | None) -> Any:
    return None if answer is None else pickle.loads(answer)
