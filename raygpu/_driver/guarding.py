"""Starting Ray for a job whose plain tasks and actors are guarded."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray import cloudpickle

from raygpu._devices.mask import MASK
from raygpu._driver.context import driver
from raygpu._driver.settings import TASK_FIELDS, conflict
from raygpu._log import say
from raygpu._ray import hooks, private
from raygpu._ray.shipping import shipped
from raygpu._tasks import install
from raygpu._tasks.context import GuardedJob, context
from raygpu.report import GpuReport
from raygpu.spec import GpuSpec, as_spec

_HOOK = "worker_process_setup_hook"


def spec_for(guard_tasks: Any, wait_timeout_s: float | None) -> GpuSpec | None:
    """From `raygpu.init`'s argument, and the flags of `raygpu run`."""
    if isinstance(guard_tasks, str):
        raise conflict(f"guard_tasks={guard_tasks!r} is text.", "write True, False, or a spec.")
    own = (
        {}
        if isinstance(guard_tasks, bool) or guard_tasks is None
        else as_spec(guard_tasks).model_dump(exclude_defaults=True)
    )
    if others := own.keys() - {*TASK_FIELDS}:
        raise conflict(
            f"guard_tasks has {', '.join(sorted(others))}, which a task or actor does not take from a spec.",
            f"keep to {', '.join(TASK_FIELDS)}. device_ids is an argument of raygpu.init itself.",
        )
    if guard_tasks in (False, None) and driver.flags.for_tasks is None:
        return None
    return GpuSpec(**{"wait_timeout_s": wait_timeout_s, **own, **(driver.flags.for_tasks or {})})


def init_and_guard(
    spec: GpuSpec, is_pinned: bool, arguments: dict[str, Any], init: Callable[[dict[str, Any]], Any]
) -> Any:
    from raygpu._driver.tasks import TaskRun

    if context.job:  # a notebook's cell has been run again
        return init(arguments)
    hooks.require(private.TASK_HOOKS)
    attaches = ray.is_initialized() or private.would_attach(arguments)
    is_idle = driver.flags.values.get("device_ids") == "idle"
    job = GuardedJob(spec.check, is_idle or (attaches and (is_pinned or bool({MASK, "SLURM_JOB_ID"} & {*os.environ}))))
    own = dict(arguments.get("runtime_env") or getattr(arguments.get("job_config"), "runtime_env", None) or {})
    if why_not := _why_no_hook(own):
        say(f"work that the job's own tasks and actors start is not guarded, as {why_not}.")
    else:
        arguments = {**arguments, "runtime_env": {**own, _HOOK: _setup_hook(job, own.get(_HOOK))}}
    result = init(arguments)
    driver.tasks = TaskRun(spec, job)
    return result


def _why_no_hook(own: Mapping[str, Any]) -> str | None:
    submitted = private.submitted_runtime_env()
    if ray.is_initialized():
        return "Ray was running already"
    if _HOOK in submitted:
        return f"the submitted job has a {_HOOK} of its own"
    return "Ray allows no setup hook beside an image" if {"image_uri", "container"} & {*own, *submitted} else None


def _setup_hook(job: GuardedJob, users: Any) -> Callable[[], None]:
    parcel = cloudpickle.dumps((shipped(install.in_worker), job))

    def raygpu_setup() -> None:
        import pkgutil

        if users:
            (pkgutil.resolve_name(users) if isinstance(users, str) else users)()
        try:
            in_worker, job = cloudpickle.loads(parcel)
            in_worker(job)
        except Exception as error:  # Ray would end the worker
            print(f"raygpu: work that this worker starts is not guarded, after {error!r}.")

    return raygpu_setup


def tasks_report() -> GpuReport | None:
    """The record of the plain tasks and actors that `raygpu.init(guard_tasks=True)` has guarded so far."""
    return driver.tasks.run.reporter.report if driver.tasks else None
