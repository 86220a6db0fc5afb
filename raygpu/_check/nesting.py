"""A trainer inside a trial waits for resources, which that trial and its neighbours may never give up."""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any

from raygpu._check import worker
from raygpu._check.order import InnerTrainer
from raygpu.errors import fault

_TRAINERS = "ray.train.v2.api.data_parallel_trainer"


def watch_trainers() -> None:
    """Call this in a trial. It covers Ray's own trainers too."""
    try:
        from wrapt import register_post_import_hook
    except ImportError:  # a worker need not have raygpu's dependencies; this way only costs it a tenth of a second
        _patch(import_module(_TRAINERS))
    else:
        register_post_import_hook(_patch, _TRAINERS)


def _patch(module: Any) -> None:
    ray_fit = module.DataParallelTrainer.fit

    @functools.wraps(ray_fit)
    def fit(self: Any) -> Any:
        if worker.current is None:
            return ray_fit(self)
        order, scaling = worker.current.order, self.scaling_config
        if order.by_default:
            raise fault(
                "conflicting-settings",
                "a trainer runs inside a trial that raygpu gave a GPU by default, which its workers cannot use.",
                "give the outer tuner resources={'gpus_per_worker': 0}, or use `raygpu run --train-in-tune`.",
            )
        worker.post(order, InnerTrainer(order.key, (scaling._resources_per_worker_not_none,) * scaling.min_workers))
        try:
            return ray_fit(self)
        finally:
            worker.post(order, InnerTrainer(order.key))

    module.DataParallelTrainer.fit = fit
