"""Tune's resource and actor managers, on top of raygpu's placer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ray
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.air.execution.resources.placement_group import PlacementGroupAcquiredResources
from ray.air.execution.resources.resource_manager import ResourceManager

from raygpu._cluster.fit import Request
from raygpu._cluster.placer import Placer
from raygpu.tune._resources import as_request


class Resources(ResourceManager):
    def __init__(self, placer: Placer) -> None:
        self.placer = placer
        self._requests: dict[Any, Request] = {}

    def request(self, factory: Any) -> Request:
        if factory not in self._requests:
            self._requests[factory] = as_request(factory)
        return self._requests[factory]

    def request_resources(self, resource_request: Any) -> None:
        self.placer.ask(self.request(resource_request))

    def cancel_resource_request(self, resource_request: Any) -> None:
        self.placer.withdraw(self.request(resource_request))

    def has_resources_ready(self, resource_request: Any) -> bool:
        return self.placer.is_ready(self.request(resource_request))

    def acquire_resources(self, resource_request: Any) -> Any:
        group = self.placer.take(self.request(resource_request))
        return PlacementGroupAcquiredResources(resource_request=resource_request, placement_group=group)

    def free_resources(self, acquired_resource: Any) -> None:
        self.placer.give_back(acquired_resource.placement_group, reuse=True)

    def get_resource_futures(self) -> list[Any]:
        return self.placer.futures()

    def update_state(self) -> None:
        self.placer.poll()

    def clear(self) -> None:
        self.placer.close()


class Actors(RayActorManager):
    """`last_word` hears of each actor that is going, and returns how long its cards should rest."""

    def __init__(self, resources: Resources, last_word: Callable[[Any], float]) -> None:
        super().__init__(resources)
        self._placer, self._last_word = resources.placer, last_word

    def _cleanup_actor(self, tracked_actor: Any) -> None:
        actor: Any
        acquired: Any
        actor, acquired = self._live_actors_to_ray_actors_resources[tracked_actor]
        # A dead actor's node may be dead too, which Ray takes a while to notice. So its group serves no next trial.
        if (rest_s := self._last_word(tracked_actor)) or self.is_actor_failed(tracked_actor):
            self._placer.give_back(acquired.placement_group, rest_s=rest_s)
        ray.kill(actor)  # Tune leaves this to the removal of the group, which may instead go to the next trial
        super()._cleanup_actor(tracked_actor)

    def cleanup(self) -> None:
        for actor, _ in self._live_actors_to_ray_actors_resources.values():
            ray.kill(actor)
        self._resource_manager.clear()
        RayActorManager.__init__(self, self._resource_manager)
