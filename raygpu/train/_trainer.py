"""GpuTrainer: Ray's TorchTrainer, on checked and pinned GPUs."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ray
import ray.train
import ray.train.torch
from ray.train.torch import TorchConfig

from raygpu._core.capacity import one_card
from raygpu._driver.listener import Listener
from raygpu._driver.run import Run
from raygpu._driver.settings import Settings, conflict, refuse_mask_in
from raygpu._ray.shipping import shipped
from raygpu.errors import RayGpuError
from raygpu.report import GpuReport
from raygpu.spec import Resources
from raygpu.train import _private, _scaling

if TYPE_CHECKING:
    from ray.train import DataConfig, Result, RunConfig, ScalingConfig


class GpuTrainer(ray.train.torch.TorchTrainer):
    """A `TorchTrainer` whose workers each get, and verify, the GPUs that `resources` asks for.

    With no GPU setting anywhere, each worker gets one GPU. All other arguments are `TorchTrainer`'s, and none
    of them is changed. `fit()` returns Ray's `Result`, and raises a `RayGpuError` if the GPUs cannot be had.
    """

    gpu_report: GpuReport | None = None
    """The record of the last `fit()`."""

    # Type checkers see Train v1's class as the base, which has none of these.
    run_config: Any
    train_run_context: Any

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
        _private.require()
        self._settings = Settings(resources)
        self._wanted = _scaling.settle(self._settings, scaling_config or ray.train.ScalingConfig())
        self._torch_config = torch_config or TorchConfig()
        refuse_mask_in(getattr(run_config, "worker_runtime_env", None), "worker_runtime_env")
        gpus = self._wanted.gpus
        scaling = _scaling.scale(self._wanted, 1 if gpus is None or isinstance(gpus, str) else gpus)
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

    def fit(self) -> Result:
        """Train, as `TorchTrainer.fit` does."""
        with Run(self._settings) as run:
            self._run, self.gpu_report = run, run.reporter.report
            try:
                storage = self.run_config.storage_context
                run.reporter.keep_in(storage.storage_filesystem, storage.experiment_fs_path)
                return run.connect().attempt(self._attempt)
            finally:
                del self._run

    def _attempt(self) -> Result:
        from raygpu.train._controller import cause_of  # it imports the hooks that __init__ has verified

        session, cluster = self._run.session, self._run.cluster
        gpus = session.gpus(self._wanted.gpus, self._wanted.accelerator_type)
        scaling = self.scaling_config = _scaling.scale(self._wanted, gpus, session)
        self.backend_config = self._backend_for(scaling, fell_back=session.on_cpu)
        self.train_run_context = replace(
            self.train_run_context, scaling_config=scaling, backend_config=self.backend_config
        )
        if self._uses_nccl and cluster.card_count(one_card()):
            _scaling.refuse_shared_ranks(scaling, len(cluster.pool.gpu_nodes))
        least = _scaling.request_for(scaling, scaling.min_workers)
        cluster.admit(least, math.ceil(scaling.max_workers / scaling.min_workers))
        count = " to ".join(map(str, sorted({scaling.min_workers, scaling.max_workers})))
        remark = " (use_gpu turned on)" if gpus and not self._wanted.config.use_gpu else ""
        session.announce(f"{count} Train worker{'s' * (count != '1')}", gpus, least, remark)
        try:
            result = super().fit()
        except ray.train.ControllerError as error:
            if isinstance(cause := cause_of(error), RayGpuError):
                raise cause.with_traceback(None) from None
            raise
        except ray.train.WorkerGroupError as error:
            first = error.worker_failures.get(0)
            if isinstance(first, RayGpuError) and first.findings[0].phase:  # the session's, and not the function's
                raise first.with_traceback(None) from None
            raise
        session.raise_error()
        return result

    @property
    def _uses_nccl(self) -> bool:
        return "nccl" in getattr(self.backend_config, "backend", "")

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        from raygpu.train import _controller

        run = self._run
        # First, so that the check comes before the callback that starts NCCL.
        guard = _controller.Guard(run.session_elsewhere(), self.scaling_config, self._uses_nccl)
        arguments["callbacks"] = [shipped(guard), *arguments["callbacks"]]
        arguments["scaling_policy"] = shipped(
            _controller.ScalingPolicy(arguments["scaling_policy"], self.scaling_config)
        )
        arguments["failure_policy"] = shipped(_controller.FailurePolicy(arguments["failure_policy"]))
        with Listener(run.receive):
            return super()._initialize_and_run_controller(**arguments)  # type: ignore[misc]


TorchTrainer = GpuTrainer
