"""Tune's controller and the packer: which actors may be reused, and what a restored sweep knows already."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.stopper import TimeoutStopper

from raygpu._core.events import Warned
from raygpu._core.packing.learned import FILE_NAME, Learned
from raygpu._driver.report_file import WholeFile
from raygpu._driver.run import Run
from raygpu._ray import hooks
from raygpu.errors import Finding, listed
from raygpu.tune import _private
from raygpu.tune._restarts import RestartingController

_SAVE_S = 5.0
_MOST_BYTES = 1 << 26
_WALL_TIMES = ("time_total_s", "time_this_iter_s", "time_since_restore", "timestamp")


class PackingController(RestartingController):
    def __init__(self, run: Run, **arguments: Any) -> None:
        storage = arguments["storage"]
        self._file = WholeFile(storage.storage_filesystem, storage.experiment_fs_path, FILE_NAME)
        self._saved, self._next_save = Learned(), 0.0
        self._may_warn = run.spec.gpus_per_worker == "auto"
        super().__init__(run, **arguments)
        hooks.require_attributes(self._actor_cache, _private.CACHE_ATTRIBUTES)
        if arguments.get("resume_config") and run.spec.gpus_per_worker == "auto":
            self._recall()

    def _recall(self) -> None:
        try:
            if (stored := self._file.read_bytes(_MOST_BYTES)) is not None:
                self._saved = Learned.model_validate_json(stored)
        except Exception as error:  # file systems raise what they like
            reason = str(error).partition("\n")[0]
            self._session.say(f"the trials are measured anew, as {self._file.path} cannot be read: {reason}")
        self._saved.teach(self._sweep.packer)

    def _save(self) -> None:
        self._next_save = time.monotonic() + _SAVE_S
        if self._run.spec.gpus_per_worker == "auto" and (learned := self._sweep.learned) != self._saved:
            self._saved = learned
            try:
                self._file.write_bytes(learned.model_dump_json().encode())
            except Exception as error:  # as above
                self._next_save = float("inf")
                self._session.say(f"a restored sweep will measure anew, as {self._file.path} failed: {error}")

    def _schedule_trial_actor(self, trial: Trial) -> None:
        super()._schedule_trial_actor(trial)
        if self._may_warn and 0 < self._request(trial).gpus < 1:
            self._may_warn = False
            if users := list(self._wall_time_users(trial)):
                found = f"{listed(users)} go{'es' * (len(users) == 1)} by wall time, and packed trials slow each other."
                fix = 'go by "training_iteration" (time_attr, stop), or set gpus_per_worker=1.'
                self._run.reporter.emit(Warned((Finding("wall-time", found, fix),)))

    def _wall_time_users(self, trial: Trial) -> Iterator[str]:
        scheduler = getattr(self._scheduler_alg, "_base_scheduler", self._scheduler_alg)
        if getattr(scheduler, "_time_attr", None) in _WALL_TIMES:
            yield type(scheduler).__name__
        yield from (f"stop={{{name!r}: ...}}" for name in trial.stopping_criterion if name in _WALL_TIMES)
        stoppers = [self._stopper]
        for each in stoppers:
            stoppers += getattr(each, "_stoppers", ())
        if any(isinstance(each, TimeoutStopper) for each in stoppers):
            yield "the sweep's time budget"

    def _maybe_reuse_cached_actor(self, trial: Trial) -> bool:
        cached = self._actor_cache._cached_objects.get(trial.placement_group_factory)
        if cached and trial not in self._resetting_trials:
            own = self._launches.get(self._trial_to_actor.get(trial))
            if own and self._sweep.has_card(own):
                return False
            launch = self._launches.get(cached[0])
            if not (launch and self._sweep.may_renew(launch, trial.trial_id)):
                tracked: Any = self._actor_cache.pop_cached_object(trial.placement_group_factory)
                tracked.set_on_stop(None)
                tracked.set_on_error(None)
                self._remove_actor(tracked)
                return False
        is_reused = super()._maybe_reuse_cached_actor(trial)
        if is_reused and trial in self._trial_to_actor:
            self._sweep.renew(self._launch_of(trial), trial.trial_id)
        return is_reused

    def _watch(self) -> None:
        super()._watch()
        if time.monotonic() > self._next_save:
            self._save()

    def cleanup(self) -> None:
        super().cleanup()
        self._save()
