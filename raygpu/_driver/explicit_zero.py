"""Telling zero GPUs that the user wrote from Ray's default of none, without changing any value in Ray's objects.

raygpu gives a worker one GPU unless the user has said otherwise, and Ray's configs do not record who said what. So the
calls that build them are wrapped: by `raygpu run`, and in `raygpu.train` and `raygpu.tune`. This imports no Ray.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakValueDictionary

MARK = "_raygpu_no_gpu"
"""An attribute of a PlacementGroupFactory, and a key in a pickled ScalingConfig."""
RLLIB_MARK = "_zero_gpus_chosen"
"""An attribute of an AlgorithmConfig, and so a key of its `to_dict()`. It is taken out before the build."""
RLLIB_COUNTS = ("num_gpus", "num_gpus_per_learner")

_chose_no_gpu: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""By id. A ScalingConfig cannot carry an attribute, since people call ScalingConfig(**vars(config))."""


def is_marked(config: Any) -> bool:
    """For a PlacementGroupFactory or a ScalingConfig."""
    return id(config) in _chose_no_gpu or bool(getattr(config, MARK, False))


# Tune drops every amount that is zero.


def is_in_dict(resources: object) -> bool:
    return isinstance(resources, dict) and resources.get("gpu", resources.get("GPU")) == 0


def factory_from_dict(rays: Callable[..., Any], spec: Any = None) -> Any:
    """Wraps `resource_dict_to_pg_factory`, which writes a zero of its own for a dict that has no GPU."""
    factory = rays(None if is_in_dict(spec) and not any(spec.values()) else spec)
    vars(factory).pop(MARK, None)
    if is_in_dict(spec):
        setattr(factory, MARK, True)
    return factory


def init_factory(rays: Callable[..., None], factory: Any, bundles: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps `PlacementGroupFactory.__init__`."""
    rays(factory, bundles, *args, **kwargs)
    if {each["GPU"] for each in bundles if "GPU" in each} == {0}:
        setattr(factory, MARK, True)


# Train's use_gpu is False by default.


def init_scaling(rays: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps `ScalingConfig.__init__`."""
    names = [field.name for field in dataclasses.fields(config)]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    is_said = "use_gpu" in given
    # dataclasses.replace passes the caller's changes first, and then every other field in its order.
    if (
        is_said
        and (source := _being_replaced()) is not None
        and names[0] in list(given)[: list(given).index("use_gpu")]
    ):
        is_said = bool(source.use_gpu) or is_marked(source)
    if not is_said and isinstance(resources := given.get("resources_per_worker"), dict) and resources.get("GPU"):
        given["use_gpu"] = True
    rays(config, **given)
    if is_said and not config.use_gpu:
        _chose_no_gpu[id(config)] = config


def _being_replaced() -> Any:
    """The config that `dataclasses.replace` is copying, if that is what called the constructor."""
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_name == "__init__" or frame.f_globals["__name__"].startswith("raygpu.")):
        frame = frame.f_back
    return frame.f_locals[frame.f_code.co_varnames[0]] if frame.f_globals is vars(dataclasses) else None


def scaling_state(config: Any) -> dict[str, Any]:
    """`ScalingConfig.__getstate__`, which carries the choice into copies and other processes."""
    return {**vars(config), MARK: True} if is_marked(config) else vars(config)


def set_scaling_state(config: Any, state: Mapping[str, Any]) -> None:
    vars(config).update(state)
    if vars(config).pop(MARK, False):
        _chose_no_gpu[id(config)] = config


# RLlib's counts are zero by default.


def set_rllib_counts(rays: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `AlgorithmConfig.resources` and `AlgorithmConfig.learners`."""
    result = rays(config, *args, **kwargs)
    if any(kwargs.get(name) == 0 for name in RLLIB_COUNTS):
        setattr(config, RLLIB_MARK, True)
    return result


def is_written_by_hand(values: Any) -> bool:
    """For an RLlib config that is a dict. One from `to_dict()` has every key, with the defaults' zeros."""
    return isinstance(values, dict) and "_fake_gpus" not in values


def update_rllib_config(rays: Callable[..., Any], config: Any, config_dict: Any) -> Any:
    """Wraps `AlgorithmConfig.update_from_dict`, which `from_dict` calls too."""
    result = rays(config, config_dict)
    if is_written_by_hand(config_dict) and any(config_dict.get(name) == 0 for name in RLLIB_COUNTS):
        setattr(config, RLLIB_MARK, True)
    return result


def set_rllib_attribute(rays: Callable[..., None], config: Any, name: str, value: Any) -> None:
    """Wraps `AlgorithmConfig.__setattr__` and `__setitem__`, through which RLlib also sets its own defaults."""
    rays(config, name, value)
    if name in RLLIB_COUNTS and value == 0:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__") in (__name__, "raygpu._patching"):
            frame = frame.f_back
        if not str(frame.f_globals.get("__name__")).startswith(("ray.", "raygpu.")):
            setattr(config, RLLIB_MARK, True)
