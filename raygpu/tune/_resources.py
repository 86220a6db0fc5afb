"""From a spec and what a trainable asks for to the bundles that a trial gets."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ray.tune import PlacementGroupFactory
from ray.tune.execution.placement_groups import resource_dict_to_pg_factory
from ray.tune.trainable import FunctionTrainable

from raygpu._core.capacity import Request, accelerator_in, with_accelerator
from raygpu._driver.run import Run
from raygpu._driver.settings import Settings, conflict, refuse_misspelt
from raygpu._ray import hooks
from raygpu.tune import _private

_NO_GPU = "_raygpu_no_gpu"


@dataclass(frozen=True)
class TrialResources:
    factory: PlacementGroupFactory
    gpus: float
    """For each worker: the trial itself, or its learners."""
    by_default: bool = False
    is_function: bool = False
    config: Mapping[str, Any] = field(default_factory=dict)
    """What an RLlib algorithm's config must say to use them."""


def noting_zero(resources: Any) -> Any:
    """Tune drops a zero amount. This keeps an explicit `"gpu": 0`, which chooses the CPU, as a mark."""
    if isinstance(resources, dict) and resources.get("gpu", resources.get("GPU")) == 0:
        factory = resource_dict_to_pg_factory(resources if any(resources.values()) else None)
        setattr(factory, _NO_GPU, True)
        return factory
    if callable(resources) and not isinstance(resources, PlacementGroupFactory):
        return lambda config: noting_zero(resources(config))
    return resources


def is_algorithm(trainable: Any) -> bool:
    module = sys.modules.get("ray.rllib.algorithms.algorithm")
    return module is not None and isinstance(trainable, type) and issubclass(trainable, module.Algorithm)


def refuse_rllib_fields(settings: Settings) -> None:
    settings.refuse("num_workers", "a trial is a single worker", "limit the trials with max_concurrent_trials.")
    settings.refuse("gpus_per_env_runner", "the trainable is not an RLlib algorithm", "leave it out.")


def as_request(factory: Any) -> Request:
    hooks.require_attributes(factory, _private.FACTORY_ATTRIBUTES)
    arguments = dict(factory._bound.arguments)
    bundles, strategy = arguments.pop("bundles"), arguments.pop("strategy")
    return Request(bundles, strategy, arguments.pop("bundle_label_selector", None) or (), arguments)


def head_gpus(factory: Any) -> float:
    return _bundles(factory)[0].get("GPU", 0)


def plan(run: Run, trainable: Any, config: dict[str, Any], asked: Any) -> TrialResources:
    """`asked` is what the trial would get from plain Tune."""
    bundles = _bundles(asked)
    for bundle in bundles:
        refuse_misspelt(bundle)
    if is_algorithm(trainable):
        return _plan_algorithm(run, trainable, config, asked)
    settings = run.settings
    refuse_rllib_fields(settings)
    holders = [index for index, bundle in enumerate(bundles) if bundle.get("GPU")] or [0]
    first, said_as = bundles[holders[0]], f"the trainable asks for {bundles[0] if len(bundles) == 1 else bundles}"
    their_gpus = _said_gpus(asked, first)
    setting = settings.settle("gpus_per_worker", their_gpus, said_as if their_gpus else "the trainable asks for 0 GPUs")
    their_cpus = bundles[0].get("CPU")
    cpus = settings.settle("cpus_per_worker", None if their_cpus == 1 else their_cpus, said_as)
    model = settings.settle("accelerator_type", accelerator_in(first), said_as)
    gpus = run.session.gpus(setting, model, is_alone=len(holders) == 1)
    for index in holders:
        amount = bundles[index]["GPU"] if gpus and gpus == their_gpus else gpus
        bundles[index] = {**with_accelerator(bundles[index], model if gpus else None), "GPU": amount}
    if cpus is not None:
        bundles[0]["CPU"] = cpus
    if not any(amount for bundle in bundles for amount in bundle.values()):
        bundles[0]["CPU"] = 1
    is_function = isinstance(trainable, type) and issubclass(trainable, FunctionTrainable)
    return TrialResources(_like(asked, bundles), gpus, setting is None and bool(gpus), is_function)


def _plan_algorithm(run: Run, trainable: Any, config: dict[str, Any], asked: PlacementGroupFactory) -> TrialResources:
    from raygpu.rllib import _config

    # `with_resources` replaces an algorithm's request and leaves its config alone, so it is read as a setting.
    own = next(each for each in trainable.__mro__ if "with_resources" not in each.__qualname__ and _asks(each))
    wrapped = next(each for each in trainable.__mro__ if _asks(each)) is not own
    given = _bundles(asked)
    said = _said_gpus(asked, given[0]) if wrapped and len(given) == 1 else None
    chosen = _config.plan(run, trainable, config, said)
    needed = _asks(own).__func__(trainable, {**config, **chosen.changes})
    if not isinstance(needed, PlacementGroupFactory):
        needed = resource_dict_to_pg_factory(needed)
    bundles = _bundles(needed)
    if wrapped and len(given) > 1 and not run.session.on_cpu:
        if as_request(asked).gpus < as_request(needed).gpus:
            raise conflict(
                f"with_resources reserves {given}, and the algorithm needs {bundles}.",
                "leave with_resources out: the algorithm's config says what it needs.",
            )
        needed, bundles = asked, given
    elif wrapped:
        extras = {name: max(n, bundles[0].get(name, 0)) for name, n in given[0].items() if name != "GPU"}
        bundles[0] |= extras
    if chosen.accelerator_type:
        bundles = [with_accelerator(each, chosen.accelerator_type) if each.get("GPU") else each for each in bundles]
    return TrialResources(_like(needed, bundles), chosen.gpus, config=chosen.changes)


def _asks(cls: type) -> Any:
    return vars(cls).get("default_resource_request")


def _said_gpus(asked: PlacementGroupFactory, bundle: Mapping[str, float]) -> float | None:
    return bundle.get("GPU", 0 if getattr(asked, _NO_GPU, False) else None)


def _bundles(factory: PlacementGroupFactory) -> list[dict[str, float]]:
    return [{}, *factory.bundles] if factory.head_bundle_is_empty else factory.bundles


def _like(factory: Any, bundles: list[dict[str, float]]) -> PlacementGroupFactory:
    return PlacementGroupFactory(bundles, factory.strategy, *factory._args, **factory._kwargs)
