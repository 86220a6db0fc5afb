"""Starting remote learners and env runners: each on a placed card, checked before its model is built.

No hook goes into a config, because RLlib pickles configs into checkpoints.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raygpu._check import worker
from raygpu._check.order import Order
from raygpu._cluster import hooks
from raygpu._cluster.shipping import named_like, shipped
from raygpu.rllib import _private
from raygpu.rllib._crew import Crew, Post

_POLL_S = 0.25
_Executor: Any = hooks.find(_private.EXECUTOR.hook)


@contextlib.contextmanager
def posing_as(instance: Any, cls: type) -> Iterator[None]:
    """RLlib writes `type(self)` into a checkpoint, which must open without raygpu."""
    own, instance.__class__ = instance.__class__, cls
    try:
        yield
    finally:
        instance.__class__ = own


def _checked(base: Any, order: Order, *, numbered: bool = False) -> Any:
    """A subclass that is checked whenever it is constructed, restarts included. It is pickled by value."""
    check, require_passed, pose = shipped(worker.check), shipped(worker.require_passed), shipped(posing_as)
    parcel = shipped(order)

    class Checked(base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if not check(replace(parcel, role=f"{parcel.role} {os.getpid()}") if numbered else parcel):
                super().__init__(*args, **kwargs)
            elif ray.get_runtime_context().was_current_actor_reconstructed:
                require_passed()  # or RLlib would take it for healthy; at a first start, its parent asks

        def save_to_path(self, *args: Any, **kwargs: Any) -> Any:
            with pose(self, base):
                return base.save_to_path(self, *args, **kwargs)

    return named_like(base, Checked)


class Learners(_Executor):  # type: ignore[misc]
    def __init__(self, crew: Crew, **arguments: Any) -> None:
        super().__init__(**arguments)
        hooks.require_attributes(self, _private.EXECUTOR_ATTRIBUTES)
        self._crew = crew

    def start(self, *, train_cls: Any, **arguments: Any) -> None:
        bundle = {name: amount for name, amount in self._resources_per_worker.items() if amount}
        if "GPU" not in bundle:
            super().start(train_cls=_checked(train_cls, self._crew.on_cpu("learner")), **arguments)
            return
        while True:
            post = self._crew.post("learner", bundle, self._num_workers)
            self._placement_group = post.group
            checked = _checked(train_cls, replace(post.order, alone=False), numbered=self._num_workers > 1)
            try:  # the hook runs on every learner before the process group is made
                with self._crew.watching(post):
                    super().start(worker.require_passed, train_cls=checked, **arguments)
            except ray.exceptions.RayError as error:
                if failed := isinstance(cause := getattr(error, "cause", None), worker.CheckFailed):
                    self._crew.hear(getattr(cause, "args", ()))
                if not self._crew.must_retry(post, passed=False if failed else None):
                    raise
            else:
                self._crew.must_retry(post, passed=True)
                return


class Runners(EnvRunnerGroup):
    def __init__(self, crew: Crew, **arguments: Any) -> None:
        self._crew = crew
        self._role = "evaluation runner" if arguments["config"].in_evaluation else "env runner"
        self._posts: dict[int, Post] = {}
        self._arguments: dict[int, dict[str, Any]] = {}
        super().__init__(**arguments)

    @property
    def on_gpu(self) -> bool:
        return bool(self._posts)

    def _make_worker(self, **arguments: Any) -> Any:
        index = arguments["worker_index"]
        if index == 0:
            return super()._make_worker(**arguments)
        hooks.require_attributes(self, _private.GROUP_ATTRIBUTES)
        own: Any = self.env_runner_cls, self._remote_args
        runner_class, options = own
        if options["num_gpus"]:
            bundle = {"GPU": options["num_gpus"], "CPU": options["num_cpus"], **(options["resources"] or {})}
            post = self._crew.post(f"{self._role} {index}", {name: n for name, n in bundle.items() if n})
            self._posts[index], self._arguments[index] = post, arguments
            self.env_runner_cls = _checked(runner_class, replace(post.order, alone=True))
            if post.group:
                self._remote_args = {**options, "scheduling_strategy": PlacementGroupSchedulingStrategy(post.group)}
        else:
            # Since Ray 2.56 a process that reserved no GPU still sees them all.
            self.env_runner_cls = _checked(runner_class, self._crew.on_cpu(f"{self._role} {index}"))
        try:
            return super()._make_worker(**arguments)
        finally:
            self.env_runner_cls, self._remote_args = own

    def add_workers(self, num_workers: int, validate: bool = False) -> None:
        """RLlib swallows a runner's failure to start, so each verdict is awaited before it can."""
        known = set(self._posts)
        super().add_workers(num_workers, validate=False)
        for index in sorted(set(self._posts) - known):
            self._see_through(index)
        super().add_workers(0, validate=validate)

    def mend(self) -> None:
        """Replace the runners that Ray has restarted, and whose check then failed."""
        for index in self._posts:
            if self._crew.troubled(self._posts[index]):
                self._see_through(index)
                self._worker_manager.set_actor_state(index, healthy=False)  # so that RLlib sends it the weights

    def _see_through(self, index: int) -> None:
        actors: Any = self._worker_manager._actors
        while self._crew.must_retry(self._posts[index], passed=self._passed(actors[index], self._posts[index])):
            ray.kill(actors[index])
            actors[index] = self._make_worker(**self._arguments[index])

    def _passed(self, actor: Any, post: Post) -> bool | None:
        future = actor.__ray_call__.remote(worker.last_verdicts)
        while not ray.wait([future], timeout=_POLL_S)[0]:
            self._crew.catch_up()
            if self._crew.troubled(post):
                return False
        try:
            verdicts = ray.get(future)
        except ray.exceptions.RayActorError:
            return None
        self._crew.hear(verdicts)
        return not any(each.faults for each in verdicts)
