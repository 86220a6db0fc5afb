"""How workers tell their run what they found: Ray hides or swallows errors from actors that are starting."""

from __future__ import annotations

import pickle
import time
from typing import Any

import ray

NODE_ID = "ray.io/node-id"


def on_node(node_id: str) -> dict[str, Any]:
    """Options for a task or actor that runs on one node, takes nothing, and joins no placement group."""
    return {"num_cpus": 0, "label_selector": {NODE_ID: node_id}, "scheduling_strategy": "DEFAULT"}


class Mailbox:
    """A queue for each topic, in an actor on the creator's node. It ends when its creator does."""

    def __init__(self) -> None:
        class RayGpuMailbox:  # local, and holding only bytes, so that its process needs no raygpu
            def __init__(self) -> None:
                self.topics: dict[str, list[tuple[float, bytes]]] = {}

            def post(self, topic: str, message: bytes) -> None:
                self.topics.setdefault(topic, []).append((time.time(), message))

            def drain(self, topic: str) -> list[tuple[float, bytes]]:
                return self.topics.pop(topic, [])

        here = on_node(ray.get_runtime_context().get_node_id())
        self._actor: Any = ray.remote(RayGpuMailbox).options(**here).remote()

    def post(self, topic: str, message: object) -> None:
        """Returns once the message has arrived, so it outlasts the sender."""
        ray.get(self._actor.post.remote(topic, pickle.dumps(message)))

    def drain(self, topic: str) -> list[tuple[float, Any]]:
        """The messages since the last call, each with its time of arrival."""
        return [(arrived, pickle.loads(message)) for arrived, message in ray.get(self._actor.drain.remote(topic))]

    def close(self) -> None:
        ray.kill(self._actor)
