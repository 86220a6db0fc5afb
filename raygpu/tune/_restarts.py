"""Tune's controller in mid-run: a trial's failure, or its last result, is held until the session knows the next step.

A restarted trial goes back to PENDING as a paused one does. So no scheduler or searcher hears of a failure.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from raygpu._core.columns import DEVICE, KEYS, result_columns
from raygpu._core.plan import Launch
from raygpu._driver.run import Run
from raygpu.errors import RayGpuError
from raygpu.tune._controller import Controller
from raygpu.tune._trial import EVENTS


@dataclass
class _Held:
    launch: Launch
    status: str
    go_on: Callable[[], None] | None = None
    """What Tune would have done."""
    has_died: bool = False
    has_failed: bool = False


class RestartingController(Controller):
    def __init__(self, run: Run, **arguments: Any) -> None:
        self._held: dict[Trial, _Held] = {}
        super().__init__(run, **arguments)

    def _launch_of(self, trial: Trial) -> Launch:
        return self._launches[self._trial_to_actor[trial]]

    def _schedule_trial_save(self, trial: Trial, result: Any = None) -> Any:
        if trial in self._trial_to_actor:
            self._launch_of(trial).work.has_saved = True
        return super()._schedule_trial_save(trial, result)

    def stop_trial(self, trial: Trial) -> None:
        if trial in self._trial_to_actor and trial.status == Trial.RUNNING:
            result = flatten_dict({**trial.last_result, "done": False})  # Tune sets that whenever it stops a trial
            self._launch_of(trial).work.is_done = any(
                result.get(name, -float("inf")) >= limit for name, limit in trial.stopping_criterion.items()
            )
        super().stop_trial(trial)  # type: ignore[no-untyped-call]

    def _on_training_result(self, trial: Trial, result: Any) -> None:
        ray_method: Any = super()._on_training_result
        launch = self._launch_of(trial)
        self._session.reported(launch)
        for each in result if isinstance(result, list) else [result]:
            self._complete_columns(trial, launch, each)
        events = (result[-1] if isinstance(result, list) else result).pop(EVENTS, None)
        if events is None:
            ray_method(trial, result)
            return
        self._accept(events)
        self._held[trial] = _Held(launch, trial.status, lambda: ray_method(trial, result))
        self._settle(trial)

    def _complete_columns(self, trial: Trial, launch: Launch, result: dict[str, Any]) -> None:
        if "training_iteration" in trial.last_result and DEVICE not in trial.last_result:
            for key in KEYS:  # it was restored from a run without them, and its CSV file has its header already
                result.pop(key, None)
        elif any(each.check.role for each in self._session.running.of(launch)):  # RLlib's remote learners and runners
            result.update(result_columns(self._session.running.figures([launch])))

    def _died(self, trial: Trial, launch: Launch) -> None:
        """Its group is kept meanwhile, so that no other trial gets a card that is in doubt."""
        self._session.read()
        self._session.recovery.died(launch)
        if trial in self._resetting_trials:
            self._assign(launch, trial)
        self._held[trial] = _Held(launch, Trial.RUNNING, has_died=True)

    def _failed(self, trial: Trial, exception: Exception) -> None:
        ray_method = super()._failed
        if trial not in self._held and trial in self._trial_to_actor:
            self._session.read()
            self._held[trial] = _Held(self._launch_of(trial), trial.status)
            if trial in self._resetting_trials:
                self._assign(self._launch_of(trial), trial)
        if trial in self._held:
            self._held[trial].go_on, self._held[trial].has_failed = lambda: ray_method(trial, exception), True
        else:
            ray_method(trial, exception)

    @property
    def _expects_news(self) -> bool:
        return bool(self._held) or super()._expects_news

    def _watch(self) -> None:
        super()._watch()
        for tracked, trial in self._actor_to_trial.items():  # Ray may never tell, if only an env runner was ended
            launch = self._launches[tracked]
            if trial.status == Trial.RUNNING and trial not in self._held and self._session.recovery.has_cause(launch):
                ray.kill(self._actor_manager.actor_and_group(tracked)[0])
                self._held[trial] = _Held(launch, trial.status)
        for trial in list(self._held):
            self._settle(trial)

    def _settle(self, trial: Trial) -> None:
        held = self._held[trial]
        if (next_step := self._session.next_step(held.launch, has_failed=held.has_failed)) is None:
            return
        del self._held[trial]
        if held.has_died:
            self._resetting_trials.discard(trial)
            self._session.release(held.launch)
        if trial.status != held.status:  # the sweep has been stopped meanwhile
            return
        if next_step.restart:
            self._restart(trial)
        elif next_step.error:
            self._give_up(trial, next_step.error, ray_may_retry=next_step.ray_may_retry)
        elif held.go_on:
            held.go_on()

    def _give_up(self, trial: Trial, error: RayGpuError, *, ray_may_retry: bool) -> None:
        """Fail the trial. `result.error` keeps an error's type only if it comes wrapped as a RayTaskError."""
        wrapped = RayTaskError("train", f"raygpu.{type(error).__name__}: {error}", error).as_instanceof_cause()
        own, trial.max_failures = trial.max_failures, trial.max_failures if ray_may_retry else 0
        try:
            super()._failed(trial, wrapped)
        finally:
            trial.max_failures = own
