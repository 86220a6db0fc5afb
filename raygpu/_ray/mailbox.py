"""How workers tell their run what they found: Ray hides or swallows errors from actors that are starting."""

from __future__ import annotations

import contextlib
import pickle
import time
import uuid
from collections.abc import Mapping
from typing import Any

import ray

from raygpu._ray.store import NAMESPACE

NODE_ID = "ray.io/node-id"
_ANSWER_S = 10.0
_START_S = 600.0  # it may have to wait for the job's runtime_env


def on_node(node_id: str) -> dict[str, Any]:
    """Options for a task or actor that runs on one node, takes nothing, and joins no placement group."""
    return {"num_cpus": 0, "label_selector": {NODE_ID: node_id}, "scheduling_strategy": "DEFAULT"}


class Mailbox:
    """A queue for each topic, in an actor on the creator's node. It ends when its creator does.

    No method raises for a failure of the actor. The creator replaces it, the others find the new one by its name,
    and the messages that it held are lost. `losses` counts how often this copy has seen that happen.
    """

    def __init__(self) -> None:
        self._name, self._is_creator = f"mailbox-{uuid.uuid4().hex}", True
        self._actor, self._has_answered = self._create(), False
        self.losses = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_is_creator": False}

    def _create(self) -> Any:
        class RayGpuMailbox:  # local, and holding only plain values, so that its process needs no raygpu
            def __init__(self) -> None:
                self.topics: dict[str, list[tuple[float, bytes]]] = {}
                self.notes: dict[str, Any] = {}

            def post(self, topic: str, message: bytes, key: str) -> list[Any]:
                self.topics.setdefault(topic, []).append((time.time(), message))
                return [self.notes[key]] if key in self.notes else []

            def publish(self, notes: dict[str, Any]) -> None:
                self.notes = notes

            def drain(self, topic: str) -> list[tuple[float, bytes]]:
                return self.topics.pop(topic, [])

        here = on_node(ray.get_runtime_context().get_node_id())
        return ray.remote(RayGpuMailbox).options(name=self._name, namespace=NAMESPACE, **here).remote()

    def post(self, topic: str, event: object) -> None:
        """Returns once the event has arrived, so that the event outlasts its sender."""
        self.exchange(topic, event, "")

    def exchange(self, topic: str, event: object, key: str) -> list[Any]:
        """Post, and return the note that has been published for a key, if there is one."""
        for _ in range(2):
            try:
                return list(ray.get(self._actor.post.remote(topic, pickle.dumps(event), key), timeout=_ANSWER_S))
            except ray.exceptions.GetTimeoutError:  # it is still queued
                break
            except ray.exceptions.RayError:
                self._reconnect()
        return []

    def publish(self, notes: Mapping[str, Any]) -> None:
        """They replace all earlier ones, and have to be of Python's own types."""
        self._actor.publish.remote(dict(notes))

    def drain(self, topic: str) -> list[tuple[float, Any]]:
        """The messages since the last call, each with its time of arrival."""
        try:
            messages = ray.get(self._actor.drain.remote(topic), timeout=_ANSWER_S if self._has_answered else _START_S)
        except ray.exceptions.RayError:
            self._reconnect()
            return []
        self._has_answered = True
        return [(arrived, pickle.loads(message)) for arrived, message in messages]

    def _reconnect(self) -> None:
        self.losses += 1
        self._has_answered = False
        with contextlib.suppress(ValueError):  # the name is not free yet, or not taken yet: the next call tries again
            if self._is_creator:
                ray.kill(self._actor)  # it may only be stuck
                self._actor = self._create()
            else:
                self._actor = ray.get_actor(self._name, NAMESPACE)

    def close(self) -> None:
        self._is_creator = False
        ray.kill(self._actor)
