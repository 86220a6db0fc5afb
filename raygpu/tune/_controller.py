"""Tune's controller, with each trial's start held until its check has passed.

A trial whose check fails stays PENDING and gets a new actor, so no searcher, scheduler or callback hears of it, and
none of the user's max_failures is spent. Nothing of raygpu's enters the experiment's saved state.
`_private.py` lists the methods that override Tune's.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial

from raygpu._core.capacity import Request
from raygpu._core.events import Check, WorkerEvent
from raygpu._core.plan import Launch, Work
from raygpu._driver.context import driver
from raygpu._driver.run import Run
from raygpu._ray import hooks
from raygpu._worker import nesting
from raygpu.errors import RayGpuError
from raygpu.tune import _private, _resources
from raygpu.tune._manager import Actors, ForActor, Resources
from raygpu.tune._trial import FRESH_PROCESS, checked

_READ_S = 0.5
_ANSWER_S = 5.0
_END_CHECK_S = 20  # on top of Tune's own patience with the last trials' clean-up


class _ClassCache:
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._classes: dict[Any, Any] = {}

    def get(self, trainable: Any) -> Any:
        if trainable not in self._classes:
            self._classes[trainable] = self._inner.get(checked(trainable))
        return self._classes[trainable]


def _reset_as_asked(trial: Trial) -> Trial:
    """A trial that is begun anew would take raygpu's plan for the old one as the user's own request."""
    vars(trial)["placement_group_factory"] = trial._default_placement_group_factory
    return Trial.reset(trial)


class Controller(TuneController):
    def __init__(self, run: Run, **arguments: Any) -> None:
        self._run, self._session = run, run.session
        self._sweep = run.session.begin_sweep()
        self._resources = Resources(run.cluster.placer, self._sweep)
        run.reporter.keep_in(arguments["storage"].storage_filesystem, arguments["storage"].experiment_fs_path)
        self._planned: dict[Trial, _resources.TrialResources] = {}
        self._launches: dict[Any, Launch] = {}
        self._from_reset: dict[Any, Sequence[Check]] = {}
        self._died_in_check: set[Any] = set()
        self._died_resetting: set[Trial] = set()
        self._announced = self._said_leftovers = False
        self._next_read = 0.0
        self._warning: Warning | None = None
        self._not_pickled = {*vars(self), "_not_pickled"}
        super().__init__(**arguments)  # which already adds the trials of a restored experiment
        hooks.require_attributes(self, _private.CONTROLLER_ATTRIBUTES)
        self._actor_manager: Actors = Actors(self._resources, self._actor_going)
        hooks.require_attributes(self._actor_manager, _private.MANAGER_ATTRIBUTES)
        _private.require_checkpoint_attribute()
        self._class_cache = _ClassCache(self._class_cache)  # type: ignore[assignment]
        restore = f"gpu_tuner.restore({self.experiment_path!r}, trainable)"
        self._session.how_to_resume = f"Finished trials are kept. Once this is mended: {restore}."

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in self._not_pickled}

    def _request(self, trial: Trial) -> Request:
        return self._resources.request(trial.placement_group_factory)

    def _requeue_restored_trials(self, trials: list[Trial], resume_config: Any) -> None:
        for trial in trials:
            vars(trial)["reset"] = functools.partial(_reset_as_asked, trial)
        try:
            super()._requeue_restored_trials(trials, resume_config)
        finally:
            for trial in trials:
                del trial.reset

    def add_trial(self, trial: Trial) -> None:
        hooks.require_attributes(trial, _private.TRIAL_ATTRIBUTES)
        if self._placeholder_resolvers:
            trial.resolve_config_placeholders(self._placeholder_resolvers)
        own = trial._default_placement_group_factory, trial._setup_default_resource
        vars(trial)["get_trainable_cls"] = functools.cache(trial.get_trainable_cls)  # each call unpickles it anew
        if trial.status != Trial.TERMINATED and not self._session.error:
            with self._session.deferring():
                trial._default_placement_group_factory = self._session.attempt(lambda: self._plan(trial))
                trial._setup_default_resource = False
        try:
            super().add_trial(trial)
        finally:
            trial._default_placement_group_factory, trial._setup_default_resource = own
            del trial.get_trainable_cls

    def _plan(self, trial: Trial) -> Any:
        """Returns the trial's new placement group factory."""
        trial.create_placement_group_factory()
        planned = _resources.plan(self._run, trial.get_trainable_cls(), trial.config, trial.placement_group_factory)
        request = self._resources.request(planned.factory)
        self._sweep.most_at_once = self._most_at_once()
        self._run.cluster.admit(request, self._sweep.most_at_once)
        if not self._announced:
            self._announced = True
            self._session.announce("Tune trials' learners" if planned.config else "Tune trials", planned.gpus, request)
        self._planned[trial] = planned
        return planned.factory

    def _most_at_once(self) -> int | None:
        search = self._search_alg
        limits = [getattr(each, "max_concurrent", 0) for each in (search, getattr(search, "searcher", None))]
        return min((int(limit) for limit in (*limits, search.total_samples) if limit and limit < 1e6), default=None)

    def _schedule_trial_actor(self, trial: Trial) -> None:
        with self._session.deferring():
            self._run.cluster.admit(self._request(trial))  # a scheduler may have changed it
        if self._session.error:
            return
        super()._schedule_trial_actor(trial)
        tracked: Any = self._trial_to_actor.get(trial)
        if tracked not in self._actor_manager._pending_actors_to_attrs:
            return
        planned, request = self._planned[trial], self._request(trial)
        gpus = _resources.head_gpus(trial.placement_group_factory) if request.gpus else planned.gpus
        launch = self._session.launch(
            trial.trial_id, gpus, request, by_default=planned.by_default, sees_own_cards_only=True
        )
        self._launches[tracked] = launch
        self._assign(launch, trial)
        _, arguments, wanted = self._actor_manager._pending_actors_to_attrs[tracked]
        self._sweep.add(launch, is_shared=isinstance(wanted, ForActor))
        if isinstance(wanted, ForActor):
            wanted.launch, wanted.arguments = launch, arguments
        if planned.config:
            from raygpu.rllib._config import changes_for, runners_on_cpu

            on_cpu = runners_on_cpu(self._run)
            arguments["config"].update(
                changes_for(trial.get_trainable_cls(), trial.config, planned.config, on_cpu=on_cpu)
            )
        prepare = [nesting.watch_trainers, None if planned.by_default else driver.flags.in_trial]
        prepare += [driver.flags.in_gpu_trial] if gpus and not planned.config else []
        arguments.update(raygpu_plan=launch.plan, raygpu_prepare=list(filter(None, prepare)))

    def _assign(self, launch: Launch, trial: Trial) -> None:
        """Ray itself restores a class. A function has to ask for its checkpoint."""
        can_resume = not self._planned[trial].is_function
        launch.unit, launch.name, launch.work = trial.trial_id, f"trial {trial}", Work(can_resume=can_resume)

    def _accept(self, events: Sequence[WorkerEvent]) -> None:
        for event in events:
            try:
                self._session.accept(event)
            except Warning as warning:  # the user's filter has made it an error, which Tune would wrap here
                self._warning = warning

    def _passes(self, tracked: Any, verdicts: Sequence[Check] = (), *, ended: bool = True) -> bool:
        """Whether an actor's checks let its trial run. Once an error is to end the sweep, none may."""
        launch = self._launches[tracked]
        with self._session.deferring():
            self._session.passes(launch, verdicts, ended=ended)
        return not (launch.failed or self._session.error)

    def _actor_started(self, tracked_actor: Any, log: str = "STARTED") -> None:
        launch, verdicts = self._launches[tracked_actor], self._from_reset.pop(tracked_actor, ())
        actor, is_reused = self._actor_manager.actor_and_group(tracked_actor)[0], bool(verdicts)
        if not is_reused and self._session.may_lack_verdict(launch):
            with contextlib.suppress(ray.exceptions.RayError):  # Tune hears of its death by itself
                verdicts = ray.get(actor.raygpu_verdicts.remote(), timeout=_ANSWER_S)
        if self._sweep.may_begin(launch) and self._passes(tracked_actor, verdicts, ended=not is_reused):
            self._sweep.began(launch)
            super()._actor_started(tracked_actor, log)
        else:
            self._replace(tracked_actor)

    def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
        """Tune would drop a trial's own actor for a cached one, and so never reach a card that takes a while to get."""
        tracked, request, placer = self._trial_to_actor.get(trial), self._request(trial), self._run.cluster.placer
        is_steered = placer.needs_steering(request) and not self._sweep.is_shared(request)
        if tracked and trial not in self._resetting_trials and is_steered:
            is_starting = tracked not in self._actor_manager._pending_actors_to_attrs
            if is_starting or placer.is_coming(request):
                return False
        is_reused = bool(super()._maybe_reuse_cached_actor(trial))
        if tracked is not None and tracked not in self._actor_to_trial:
            self._forget_if_never_placed(tracked)
        return is_reused

    def _forget_if_never_placed(self, tracked: Any) -> None:
        """An actor that was still waiting for its group never comes to `_actor_going`."""
        if tracked in self._launches and tracked not in self._actor_manager._live_actors_to_ray_actors_resources:
            self._session.discard(self._launches.pop(tracked))

    def _on_trial_reset(self, trial: Trial, success: Any) -> None:
        (success, events), tracked = success, self._trial_to_actor[trial]
        self._from_reset[tracked] = [each for each in events if isinstance(each, Check)]
        self._accept([each for each in events if not isinstance(each, Check)])
        if success != FRESH_PROCESS:
            self._assign(self._launches[tracked], trial)
            super()._on_trial_reset(trial, success)
            return
        if not (self._said_leftovers or self._session.recovery.is_pending(self._launches[tracked])):
            self._said_leftovers = True
            self._session.say("a trial left tensors on its card, so the next gets a fresh process.")
        self._from_reset.pop(tracked)
        self._replace(tracked)

    def _actor_going(self, tracked: Any, group: Any, *, died: bool) -> None:
        trial = self._actor_to_trial.get(tracked)
        launch = self._launches[tracked]
        # A cached actor may have been ended for a fault of its last trial's, which must not cost the next one anything.
        was_ended = trial in self._resetting_trials and self._session.recovery.has_cause(launch)
        if (
            trial
            and trial.status == Trial.PENDING
            and (was_ended or not self._sweep.may_begin(launch) or not self._passes(tracked))
        ):
            self._died_in_check.add(tracked)
        del self._launches[tracked]
        launch.group = group
        if died and trial and tracked not in self._died_in_check:
            self._died(trial, launch)
        else:
            # A dead actor's node may be dead too, which Ray takes a while to notice. So its group serves no next trial.
            self._session.release(launch, keep_group=bool(launch.pause_s) or not died)

    def _died(self, trial: Trial, launch: Launch) -> None:
        self._session.release(launch)

    def _actor_failed(self, tracked_actor: Any, exception: Exception) -> None:
        if tracked_actor not in self._died_in_check:
            super()._actor_failed(tracked_actor, exception)
            return
        self._died_in_check.remove(tracked_actor)
        if (trial := self._actor_to_trial[tracked_actor]) in self._resetting_trials:
            self._died_resetting.add(trial)
        self._replace(tracked_actor)

    def _trial_task_failure(self, trial: Trial, exception: Exception) -> None:
        if trial in self._died_resetting:  # the same death, reported a second time for the `reset` call
            self._died_resetting.remove(trial)
        elif isinstance(cause := getattr(exception, "cause", None), RayGpuError):  # from a trainer or model in it
            self._session.defer(cause)
        else:
            self._failed(trial, exception)

    def _failed(self, trial: Trial, exception: Exception) -> None:
        super()._trial_task_failure(trial, exception)

    def _drop(self, tracked: Any) -> Trial:
        """End an actor in such a way that no searcher, scheduler or callback hears of it."""
        trial = self._actor_to_trial[tracked]
        self._actor_manager.clear_actor_task_futures(tracked)
        for forget in (tracked.set_on_start, tracked.set_on_stop, tracked.set_on_error):
            forget(None)
        self._actor_stopped(tracked)
        self._resetting_trials.discard(trial)
        self._actor_manager.remove_actor(tracked, kill=True)
        self._forget_if_never_placed(tracked)
        return trial

    def _replace(self, tracked: Any) -> None:
        trial = self._drop(tracked)
        if trial.status == Trial.PENDING:
            self._schedule_trial_actor(trial)
        elif not self._session.error:  # the check of an env runner that Ray restarted has failed
            self._restart(trial)

    def _restart(self, trial: Trial) -> None:
        """From its latest checkpoint, in a new actor."""
        if trial.status == Trial.PENDING:
            self._replace(self._trial_to_actor[trial])
            return
        self._cached_trial_decisions.pop(trial.trial_id, None)
        trial.temporary_state.saving_to = None
        self._schedule_trial_stop(trial, exception=RuntimeError())  # with an exception, its actor is not reused
        self._set_trial_status(trial, Trial.PENDING)
        self._callbacks.on_trial_recover(iteration=self._iteration, trials=self._trials, trial=trial)

    def step(self) -> None:
        if not self._session.error:
            super().step()
            with self._session.deferring():
                self._watch()
            if self._warning:
                raise self._warning
        try:
            if self._session.raise_or_fall_back():
                self._plan_anew()
        except RayGpuError as error:
            for tracked, trial in list(self._actor_to_trial.items()):
                if trial.status == Trial.PENDING:
                    self._drop(tracked)
            self.checkpoint(force=True, wait=True)  # Tune skips its last snapshot when a step raises
            raise error.with_traceback(None) from None

    @property
    def _expects_news(self) -> bool:
        """The first actors must not wait for the mailbox's own process to start."""
        return bool(self._actor_manager.num_live_actors)

    def _watch(self) -> None:
        session = self._session
        self._sweep.poll()
        session.waiting.serve_queue()
        if time.monotonic() < self._next_read or not self._expects_news:
            return
        self._next_read = time.monotonic() + _READ_S
        for tracked in self._actor_manager._live_actors_to_ray_actors_resources:  # those that are starting, too
            self._launches[tracked].group = self._actor_manager.actor_and_group(tracked)[1]
        session.read()
        for tracked, trial in list(self._actor_to_trial.items()):
            launch = self._launches[tracked]
            is_due = session.has_failed(launch) or (trial.status == Trial.RUNNING and session.has_news(launch))
            has_to_move = trial.status == Trial.PENDING and not (
                trial in self._resetting_trials or self._sweep.may_begin(launch)
            )
            if has_to_move or (is_due and not self._passes(tracked, ended=False)):
                self._replace(tracked)

    def _plan_anew(self) -> None:
        """Give every trial its new resources. None has started, or the session would not ask for this."""
        self._announced = False
        for tracked in list(self._actor_to_trial):
            self._drop(tracked)
        for trial in list(self._staged_trials):
            self._unstage_trial_with_resources(trial)
        self._resources_to_pending_trials.clear()
        for trial in self.get_trials():
            if not trial.is_finished():
                trial.update_resources(self._plan(trial))
            if trial.status == Trial.PENDING:
                self._pending_trials_list.append(trial)
                self._resources_to_pending_trials[trial.placement_group_factory].add(trial)

    def cleanup(self) -> None:
        self._run.interrupted = not self.is_finished()
        if not self._run.interrupted:
            self._actor_force_cleanup_timeout += _END_CHECK_S
        super().cleanup()
