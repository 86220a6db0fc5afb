"""Leading a process's GPU tasks, actors and groups to the guard. Every worker imports this, so it imports little."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import ray

from raygpu._ray import hooks, private
from raygpu._tasks import spreading, to_driver
from raygpu._tasks.context import GuardedJob, context

STANDS_FOR_NO_RETRIES = 2_000_000_011
_ON_THE_WAY = ("ray.actor", "ray.remote_function", "ray.util.tracing", "ray._private.auto_init_hook", __name__)
A_TRAIN_RUN = "a Ray Train run"
_LIBRARIES = {
    "ray.train": A_TRAIN_RUN,
    "ray.tune": "a Tune sweep",
    "ray.air": "a Tune sweep",
    "ray.rllib": "an RLlib algorithm",
    "ray.serve": "a Ray Serve deployment",
}


def install(job: GuardedJob) -> None:
    context.job = job
    patch()


def in_worker(*fields: Any) -> None:
    from raygpu._tasks import unreserved

    install(job := GuardedJob(*fields))
    os.environ.update(job.variables)
    if job.is_limited:
        unreserved.confine()
    unreserved.watch()


@functools.cache
def mend_handles() -> None:
    """Ray fails the calls of a restarting actor at once, unless the actor has a max_task_retries.

    So a checked actor that has none is given `STANDS_FOR_NO_RETRIES`, and each of its handles takes that for 0 again.
    """
    rays = ray.actor.ActorHandle.__init__

    @functools.wraps(rays)
    def __init__(self: Any, language: Any, actor_id: Any, max_task_retries: Any, *args: Any, **kwargs: Any) -> None:
        rays(
            self,
            language,
            actor_id,
            0 if max_task_retries == STANDS_FOR_NO_RETRIES else max_task_retries,
            *args,
            **kwargs,
        )

    ray.actor.ActorHandle.__init__ = __init__  # type: ignore[method-assign]


def replace_everywhere(original: Any, patched: Any) -> None:
    """Also where a module, or a notebook, has imported it by name."""
    name = original.__name__
    for module in list(sys.modules.values()):
        if (names := getattr(module, "__dict__", {})).get(name) is original:
            names[name] = patched


@functools.cache
def patch() -> None:
    for hook, kind in (private.SUBMIT_TASK, "task"), (private.SUBMIT_ACTOR, "actor"):
        hooks.put(hook, _submitting(hooks.find(hook), kind))
    for hook in private.EXPORTS:
        hooks.put(hook, spreading.exporting(hooks.find(hook)))
    mend_handles()
    make, remove = ray.util.placement_group, ray.util.remove_placement_group

    @functools.wraps(make)
    def placement_group(bundles: Any, *args: Any, **kwargs: Any) -> Any:
        has_gpu = isinstance(bundles, list) and any(isinstance(each, dict) and each.get("GPU") for each in bundles)
        if has_gpu and _is_for_the_guard():
            return import_module("raygpu._tasks.groups").make(make, bundles, *args, **kwargs)
        return make(bundles, *args, **kwargs)

    @functools.wraps(remove)
    def remove_placement_group(placement_group: Any) -> None:
        if getattr(placement_group, "withdraw", lambda: True)():
            remove(placement_group)

    replace_everywhere(make, placement_group)
    replace_everywhere(remove, remove_placement_group)


def _submitting(submit: Callable[..., Any], kind: str) -> Callable[..., Any]:
    @functools.wraps(submit)
    def _remote(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        if options.get("num_gpus") and _is_for_the_guard():
            guarded = getattr(import_module("raygpu._tasks.submit"), kind)
            return guarded(submit, self, tuple(args or ()), dict(kwargs or {}), options)
        return submit(self, args=args, kwargs=kwargs, **options)

    return _remote


def _is_for_the_guard() -> bool:
    """Ray's libraries place and restart their own workers. raygpu's wrappers guard those."""
    if context.job is None and context.guards_next_job:
        with context.starting:
            if not ray.is_initialized():
                ray.init()  # as the call itself is about to
    if context.job is None:
        return False
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        frame = frame.f_back
    caller = f"{frame.f_globals.get('__name__')}."
    if caller.endswith(".validation_manager."):  # Train's validation is a plain task
        return True
    if library := next((each for each in _LIBRARIES if caller.startswith(f"{each}.")), None):
        if library == "ray.serve" or not _is_in_a_run(library):
            to_driver.unguarded(_LIBRARIES[library], "it was started in one of Ray's workers, or not through raygpu")
        return False
    return not caller.startswith("raygpu.")


def _is_in_a_run(library: str) -> bool:
    worker = getattr(sys.modules.get("raygpu._worker.context"), "context", None)
    driver = getattr(sys.modules.get("raygpu._driver.context"), "driver", None)
    if worker and (worker.session or (worker.passed and not context.is_in_call)):
        return True
    # RLlib starts its learners through Train's executor.
    return bool(driver and driver.is_in_a_run(counts_algorithms=library in ("ray.rllib", "ray.train")))
