"""Tune's resource and actor managers, on top of raygpu's placer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ray
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.air.execution.resources.placement_group import PlacementGroupAcquiredResources
from ray.air.execution.resources.resource_manager import ResourceManager

from raygpu._core.capacity import Request
from raygpu._placement.placer import Placer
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
        """The session gives the group back, when it releases the launch."""

    def get_resource_futures(self) -> list[Any]:
        return self.placer.futures()

    def update_state(self) -> None:
        self.placer.poll()

    def clear(self) -> None:
        self.placer.close()


class Actors(RayActorManager):
    """`going` hears of each actor that is about to be removed, with its group."""

    def __init__(self, resources: Resources, going: Callable[..., None]) -> None:
        super().__init__(resources)
        self._going = going

    def actor_and_group(self, tracked_actor: Any) -> tuple[Any, Any]:
        acquired: Any
        actor, acquired = self._live_actors_to_ray_actors_resources[tracked_actor]
        return actor, acquired.placement_group

    def _cleanup_actor(self, tracked_actor: Any) -> None:
        actor, group = self.actor_and_group(tracked_actor)
        self._going(tracked_actor, group, died=self.is_actor_failed(tracked_actor))
        ray.kill(actor)  # Tune leaves this to the removal of the group, which may instead go to the next trial
        super()._cleanup_actor(tracked_actor)

    def cleanup(self) -> None:
        for actor, _ in self._live_actors_to_ray_actors_resources.values():
            ray.kill(actor)
        self._resource_manager.clear()
        RayActorManager.__init__(self, self._resource_manager)
