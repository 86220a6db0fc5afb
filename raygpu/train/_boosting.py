"""Ray's XGBoost and LightGBM trainers, guarded."""

from __future__ import annotations

import functools
from typing import Any

from raygpu._ray.shipping import named_like
from raygpu.spec import Resources
from raygpu.train._guarded import Guarded


@functools.cache
def guarded(base: type, package: str) -> Any:
    class Trainer(Guarded, base):  # type: ignore[misc]
        _booster = package

        def __init__(self, *args: Any, resources: Resources = None, scaling_config: Any = None, **kwargs: Any) -> None:
            scaling = self._settle(resources, scaling_config, kwargs.get("run_config"))
            super().__init__(*args, scaling_config=scaling, **kwargs)

    Trainer.__module__ = f"raygpu.train.{package}"
    return named_like(base, Trainer)
