"""`PlacementGroupFactory` for the drop-in module."""

from __future__ import annotations

from typing import Any

import ray.tune

from raygpu._driver import explicit_zero

_RAYS = ray.tune.PlacementGroupFactory


class _StandsForRays(type):
    """The instances are of Ray's own class, so that a sweep's saved state opens without raygpu."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not PlacementGroupFactory:
            return super().__call__(*args, **kwargs)
        explicit_zero.init_factory(_RAYS.__init__, factory := object.__new__(_RAYS), *args, **kwargs)
        return factory

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RAYS) if cls is PlacementGroupFactory else super().__instancecheck__(instance)


class PlacementGroupFactory(ray.tune.PlacementGroupFactory, metaclass=_StandsForRays):
    """Ray's PlacementGroupFactory, where an explicit `"GPU": 0` means that the trial reserves no GPU."""

    __module__ = "raygpu.tune"
