"""Tune's controller, with each trial's start held until its check has passed.

A trial whose check fails stays PENDING and gets a new actor, so no searcher, scheduler or callback hears of it, and
none of the user's max_failures is spent. Nothing of raygpu's enters the experiment's saved state.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial

from raygpu._check import nesting
from raygpu._cluster import deadlock, hooks, settings
from raygpu._cluster.fit import Request
from raygpu._cluster.run import Run
from raygpu._cluster.supervisor import NOT_STARTED, Supervisor
from raygpu.errors import RayGpuError
from raygpu.tune import _private, _resources
from raygpu.tune._manager import Actors, Resources
from raygpu.tune._trial import FRESH_PROCESS, checked

_PUMP_S = 0.5
_ANSWER_S = 5.0


class _ClassCache:
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._classes: dict[Any, Any] = {}

    def get(self, trainable: Any) -> Any:
        if trainable not in self._classes:
            self._classes[trainable] = self._inner.get(checked(trainable))
        return self._classes[trainable]


class Controller(TuneController):
    def __init__(self, run: Run, **arguments: Any) -> None:
        self._run = run
        self._supervisor = Supervisor(run.terms, run.journal)
        self._resources = Resources(self._supervisor.placer)
        run.cleanup.callback(self._supervisor.pump)
        run.cleanup.callback(self._supervisor.close)
        run.journal.keep_in(arguments["storage"].storage_filesystem, arguments["storage"].experiment_fs_path)
        self._fatal: RayGpuError | None = None
        self._plans: dict[Trial, _resources.TrialPlan] = {}
        self._keys: dict[Any, str] = {}
        self._rests: dict[Any, float] = {}
        self._died_resetting: set[Trial] = set()
        self._any_started = self._announced = self._said_leftovers = False
        self._inner_trainers: dict[str, Request] = {}
        self._next_pump = 0.0
        self._not_saved = {*vars(self), "_not_saved"}
        super().__init__(**arguments)  # which already adds the trials of a restored experiment
        hooks.require_attributes(self, _private.CONTROLLER_ATTRIBUTES)
        self._actor_manager = Actors(self._resources, self._last_word)
        hooks.require_attributes(self._actor_manager, _private.MANAGER_ATTRIBUTES)
        self._class_cache = _ClassCache(self._class_cache)  # type: ignore[assignment]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self._not_saved}

    @contextlib.contextmanager
    def _deferring(self) -> Iterator[None]:
        """Keep an error for the end of the step. Where these arise Tune would wrap them, or start the sweep anew."""
        try:
            yield
        except RayGpuError as error:
            self._fatal = self._fatal or error

    def add_trial(self, trial: Trial) -> None:
        hooks.require_attributes(trial, _private.TRIAL_ATTRIBUTES)
        if self._placeholder_resolvers:
            trial.resolve_config_placeholders(self._placeholder_resolvers)
        own = trial._default_placement_group_factory, trial._setup_default_resource
        if trial.status != Trial.TERMINATED and not self._fatal:
            with self._deferring():
                trial._default_placement_group_factory = self._plan(trial).factory
                trial._setup_default_resource = False
        try:
            super().add_trial(trial)
        finally:
            trial._default_placement_group_factory, trial._setup_default_resource = own

    def _plan(self, trial: Trial) -> _resources.TrialPlan:
        run = self._run
        trial.create_placement_group_factory()
        plan = _resources.plan(run, trial.get_trainable_cls(), trial.config, trial.placement_group_factory)
        try:
            run.admit(self._resources.request(plan.factory), self._most_at_once())
        except RayGpuError as error:
            if not run.falls_back(error):
                raise
            return self._plan(trial)
        if not self._announced:
            self._announced = True
            self._supervisor.terms = run.terms  # the first plan has settled the cap on memory
            run.announce("Tune trials' learners" if plan.config else "Tune trials", plan.gpus)
        self._plans[trial] = plan
        return plan

    def _most_at_once(self) -> int | None:
        search = self._search_alg
        limits = [getattr(each, "max_concurrent", 0) for each in (search, getattr(search, "searcher", None))]
        return min((int(limit) for limit in (*limits, search.total_samples) if limit and limit < 1e6), default=None)

    def _schedule_trial_actor(self, trial: Trial) -> None:
        with self._deferring():
            self._run.admit(self._resources.request(trial.placement_group_factory))  # a scheduler may have changed it
        if self._fatal:
            return
        super()._schedule_trial_actor(trial)
        tracked: Any = self._trial_to_actor.get(trial)
        if tracked not in self._actor_manager._pending_actors_to_attrs:
            return
        plan, factory = self._plans[trial], trial.placement_group_factory
        gpus = _resources.head_gpus(factory) if self._resources.request(factory).gpus else plan.gpus
        order = replace(self._supervisor.order(gpus, f"trial {trial}"), by_default=plan.by_default, alone=True)
        self._keys[tracked] = order.key
        arguments = self._actor_manager._pending_actors_to_attrs[tracked][1]
        if plan.config:
            from raygpu.rllib._config import changes_for, runners_on_cpu

            on_cpu = runners_on_cpu(self._run)
            arguments["config"].update(changes_for(trial.get_trainable_cls(), trial.config, plan.config, on_cpu=on_cpu))
        prepare = [nesting.watch_trainers, None if plan.by_default else settings.flags.in_trial]
        prepare += [settings.flags.in_gpu_trial] if gpus and not plan.config else []
        arguments.update(raygpu_order=order, raygpu_prepare=list(filter(None, prepare)))

    def _fails_check(self, tracked: Any, *, ended: bool) -> bool:
        """Judge what an actor's checks have found. After a fatal error, no further trial may start either."""
        trial = self._actor_to_trial[tracked]
        with self._deferring():
            outcomes = self._supervisor.outcomes(self._keys[tracked], ended=ended, name=f"trial {trial}")
            if outcomes and not self._fatal:
                note = self._restore_note() if self._any_started else NOT_STARTED
                request = self._resources.request(trial.placement_group_factory)
                rest_s = self._supervisor.judge(trial.trial_id, outcomes, request, note)
                if rest_s is not None:
                    self._rests[tracked] = rest_s
        return tracked in self._rests or self._fatal is not None

    def _restore_note(self) -> str:
        return f"Finished trials are kept. Once this is mended: gpu_tuner.restore({self.experiment_path!r}, trainable)."

    def _actor_started(self, tracked_actor: Any, log: str = "STARTED") -> None:
        self._ask_for_verdicts(tracked_actor)
        if self._fails_check(tracked_actor, ended=True):
            self._replace(tracked_actor)
        else:
            self._any_started = True
            super()._actor_started(tracked_actor, log)

    def _ask_for_verdicts(self, tracked: Any) -> None:
        """The actor is up, so its check is over. If the mailbox has lost the outcome, the actor still has it."""
        expected = bool(_resources.head_gpus(self._actor_to_trial[tracked].placement_group_factory))
        if self._supervisor.may_have_missed(self._keys[tracked], expected=expected):
            actor: Any = self._actor_manager._live_actors_to_ray_actors_resources[tracked][0]
            with contextlib.suppress(ray.exceptions.RayError):  # Tune hears of its death by itself
                self._supervisor.hear(ray.get(actor.raygpu_verdicts.remote(), timeout=_ANSWER_S))

    def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
        """Tune would drop a trial's own actor for a cached one, and so never reach a card that takes a while to get."""
        tracked: Any = self._trial_to_actor.get(trial)
        request, placer = self._resources.request(trial.placement_group_factory), self._supervisor.placer
        if tracked and trial not in self._resetting_trials and placer.needs_steering(request):
            is_starting = tracked in self._actor_manager._live_actors_to_ray_actors_resources
            if is_starting or placer.is_coming(request):
                return False
        return bool(super()._maybe_reuse_cached_actor(trial))

    def _on_trial_reset(self, trial: Trial, success: Any) -> None:
        if success != FRESH_PROCESS:
            super()._on_trial_reset(trial, success)
            return
        if not self._said_leftovers:
            self._said_leftovers = True
            self._run.journal.say("a trial left tensors on its card, so the next gets a fresh process.")
        self._replace(self._trial_to_actor[trial])

    def _last_word(self, tracked: Any) -> float:
        trial = self._actor_to_trial.get(tracked)
        if trial and trial.status == Trial.PENDING and self._fails_check(tracked, ended=True):
            self._rests.setdefault(tracked, 0)
        with self._deferring():
            self._supervisor.pump()
        self._supervisor.inner_trainers.pop(self._keys[tracked], None)
        self._supervisor.evidence.ended(self._keys.pop(tracked))
        return self._rests.get(tracked, 0) if trial else self._rests.pop(tracked, 0)

    def _actor_failed(self, tracked_actor: Any, exception: Exception) -> None:
        if self._rests.pop(tracked_actor, None) is None:
            super()._actor_failed(tracked_actor, exception)
            return
        if (trial := self._actor_to_trial[tracked_actor]) in self._resetting_trials:
            self._died_resetting.add(trial)
        self._replace(tracked_actor)

    def _trial_task_failure(self, trial: Trial, exception: Exception) -> None:
        if trial in self._died_resetting:  # the same death, reported a second time for the `reset` call
            self._died_resetting.remove(trial)
        elif isinstance(cause := getattr(exception, "cause", None), RayGpuError):  # from a trainer or model in it
            self._fatal = self._fatal or cause
        else:
            super()._trial_task_failure(trial, exception)

    def _drop(self, tracked: Any) -> Trial:
        """End an actor, without a word to its trial."""
        trial = self._actor_to_trial[tracked]
        self._actor_manager.clear_actor_task_futures(tracked)
        for forget in (tracked.set_on_start, tracked.set_on_stop, tracked.set_on_error):
            forget(None)
        self._actor_stopped(tracked)
        self._resetting_trials.discard(trial)
        self._actor_manager.remove_actor(tracked, kill=True)
        return trial

    def _replace(self, tracked: Any) -> None:
        trial = self._drop(tracked)
        if trial.status == Trial.PENDING:
            self._schedule_trial_actor(trial)
        elif not self._fatal:  # a restarted env runner failed: this is one of Ray's own retries, but uncounted
            self._try_recover(trial, RuntimeError("a GPU check failed"))  # type: ignore[arg-type]
            self._callbacks.on_trial_recover(iteration=self._iteration, trials=self._trials, trial=trial)

    def step(self) -> None:
        if not self._fatal:
            super().step()
            with self._deferring():
                self._watch()
        error, self._fatal = self._fatal, None
        if error and self._run.falls_back(error):
            self._plan_anew()
        elif error:
            for tracked, trial in list(self._actor_to_trial.items()):
                if trial.status == Trial.PENDING:
                    self._drop(tracked)
            self.checkpoint(force=True, wait=True)  # Tune skips its last snapshot when a step raises
            raise error.with_traceback(None)

    def _watch(self) -> None:
        supervisor, placer = self._supervisor, self._supervisor.placer
        placer.poll()
        for request in placer.unmet():  # a card that is now avoided may have left no room for a larger trial
            self._run.admit(request)
        supervisor.mind_the_wait([] if placer.in_use else placer.unmet())
        # With no actor there is no news, and the first ones must not wait for the mailbox's own process to start.
        if time.monotonic() < self._next_pump or not self._actor_manager.num_live_actors:
            return
        self._next_pump = time.monotonic() + _PUMP_S
        supervisor.pump()
        self._refuse_deadlock()
        troubled = supervisor.troubled()
        for tracked, trial in list(self._actor_to_trial.items()):
            key = self._keys.get(tracked)
            is_due = key in troubled or (trial.status == Trial.RUNNING and supervisor.has_news(key))
            if is_due and self._fails_check(tracked, ended=False):
                self._replace(tracked)

    def _refuse_deadlock(self) -> None:
        if self._inner_trainers == self._supervisor.inner_trainers:
            return
        self._inner_trainers = waiting = dict(self._supervisor.inner_trainers)
        live: Any = self._actor_manager._live_actors_to_ray_actors_resources
        groups = {
            key: live[each][1].placement_group for each, key in self._keys.items() if key in waiting and each in live
        }
        deadlock.refuse([(group, waiting[key]) for key, group in groups.items()], self._run.pool)

    def _plan_anew(self) -> None:
        """Give every trial the CPU. None has started, or the run would not have fallen back."""
        self._announced = False
        for tracked in list(self._actor_to_trial):
            self._drop(tracked)
        for trial in list(self._staged_trials):
            self._unstage_trial_with_resources(trial)
        self._resources_to_pending_trials.clear()
        for trial in self.get_trials():
            if not trial.is_finished():
                trial.update_resources(self._plan(trial).factory)
            if trial.status == Trial.PENDING:
                self._pending_trials_list.append(trial)
                self._resources_to_pending_trials[trial.placement_group_factory].add(trial)

    def cleanup(self) -> None:
        self._run.interrupted = not self.is_finished()
        super().cleanup()
