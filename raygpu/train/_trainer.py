"""GpuTrainer: Ray's TorchTrainer, on checked and pinned GPUs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
import ray.train
import ray.train.torch
from ray.train.torch import TorchConfig

from raygpu._driver.settings import conflict
from raygpu.spec import Resources
from raygpu.train._guarded import Guarded

if TYPE_CHECKING:
    from ray.train import DataConfig, RunConfig, ScalingConfig


class GpuTrainer(Guarded, ray.train.torch.TorchTrainer):
    """A `TorchTrainer` whose workers each get, and verify, the GPUs that `resources` asks for.

    With no GPU setting anywhere, each worker gets one GPU. All other arguments are `TorchTrainer`'s, and none
    of them is changed. `fit()` returns Ray's `Result`, and raises a `RayGpuError` if the GPUs cannot be had.
    """

    __module__ = "raygpu"

    def __init__(
        self,
        train_loop_per_worker: Callable[[], Any] | Callable[[dict[str, Any]], Any],
        *,
        resources: Resources = None,
        train_loop_config: dict[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: dict[str, Any] | None = None,
        dataset_config: DataConfig | None = None,
        **torch_trainer_arguments: Any,
    ) -> None:
        scaling = self._settle(resources, scaling_config, run_config)
        self._torch_config = torch_config or TorchConfig()
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            torch_config=self._backend_for(scaling, fell_back=False),
            scaling_config=scaling,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            **torch_trainer_arguments,
        )

    def _backend_for(self, scaling: Any, *, fell_back: bool) -> TorchConfig:
        config = copy.copy(self._torch_config)
        if config.backend == "nccl" and not scaling.use_gpu and not fell_back:
            raise conflict('the run is on the CPU, but TorchConfig has backend="nccl".', "leave the backend out.")
        if not config.backend or (fell_back and "nccl" in config.backend):
            config.backend = "nccl" if scaling.use_gpu else "gloo"
        return config


TorchTrainer = GpuTrainer
