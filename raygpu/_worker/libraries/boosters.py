"""XGBoost and LightGBM in a worker that holds a GPU. Neither uses it unless it is built for that, and told to."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import wrapt

from raygpu._worker import torch_private
from raygpu.errors import Finding, error_for

_INSTALL = {
    "xgboost": "pip uninstall xgboost-cpu && pip install --force-reinstall xgboost",
    "lightgbm": "pip install --force-reinstall --no-binary lightgbm -C cmake.define.USE_CUDA=ON lightgbm",
}


def cpu_only(package: str) -> Finding | None:
    """This starts no CUDA."""
    library = importlib.import_module(package)
    if library.build_info().get("USE_CUDA") if package == "xgboost" else _has_gpu_learner():
        return None
    found = f"{package} {library.__version__} is a CPU-only build."
    return Finding("cpu-only-build", found, f"install a GPU build ({_INSTALL[package]}), or set use_gpu=False.")


def _has_gpu_learner() -> bool:
    """LightGBM tells only by failing to train. A build has this text for each of the two learners that it lacks."""
    with open(torch_private.lightgbm_library(), "rb") as file:
        library = file.read()
    return any(b"%s Tree Learner was not enabled in this build" % each not in library for each in (b"GPU", b"CUDA"))


def insist_on_gpu(package: str) -> None:
    """Raise `model-on-cpu` as the first model begins to train, if that is on the CPU."""
    is_first = [True]

    def update(original: Callable[..., Any], booster: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if is_first and is_first.pop() and (finding := _on_cpu(package, booster)):
            raise error_for([finding], 'Set if_unused="ignore" if that is meant.')
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(importlib.import_module(package).Booster, "update", update)


def _on_cpu(package: str, booster: Any) -> Finding | None:
    if package == "xgboost":
        settings = json.loads(booster.save_config())["learner"]["generic_param"]
        device = settings.get("device") or ("cpu" if settings.get("gpu_id") == "-1" else "cuda")
        fix = 'put "device": "cuda" in its parameters.'
    else:
        device = booster.params.get("device_type") or booster.params.get("device") or "cpu"
        fix = 'put "device": "cuda" in its parameters, or "gpu" for the OpenCL build.'
    found = f"the worker holds a GPU, and {package} is about to train on the CPU."
    return Finding("model-on-cpu", found, fix) if str(device).lower() == "cpu" else None
