"""A trainer inside a trial that holds a GPU by default would leave that card idle, or wait for it for ever."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from raygpu._check import worker
from raygpu.errors import fault

_TRAINERS = "ray.train.v2.api.data_parallel_trainer"


def refuse_trainers() -> None:
    """Call this in such a trial. It covers Ray's own trainers too."""
    try:
        from wrapt import register_post_import_hook
    except ImportError:  # a worker need not have raygpu's dependencies; this way only costs it a tenth of a second
        _patch(import_module(_TRAINERS))
    else:
        register_post_import_hook(_patch, _TRAINERS)


def _patch(module: Any) -> None:
    ray_fit = module.DataParallelTrainer.fit

    def fit(self: Any) -> Any:
        if worker.current and worker.current.order.by_default:
            raise fault(
                "conflicting-settings",
                "a trainer runs inside a trial that raygpu gave a GPU by default, which its workers cannot use.",
                "give the outer tuner resources={'gpus_per_worker': 0}, or use `raygpu run --train-in-tune`.",
            )
        return ray_fit(self)

    module.DataParallelTrainer.fit = fit
