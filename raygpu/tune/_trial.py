"""The class of a trial's actor: the user's trainable, with the check in front."""

from __future__ import annotations

import functools
from typing import Any

from ray.tune.trainable import FunctionTrainable

from raygpu._ray.shipping import named_like, shipped
from raygpu._worker import check as worker
from raygpu._worker.reuse import Leftovers
from raygpu._worker.usage import EARLY_REPORTS
from raygpu.errors import RayGpuError
from raygpu.tune._resources import is_algorithm

FRESH_PROCESS = "fresh process"
"""What `reset` returns when the actor must not be reused."""


def checked(trainable: Any) -> Any:
    """A subclass that starts the user's code only after a passed check.

    After a failed one the actor stays quiet, since Ray would print a traceback for an exception. The driver has the
    verdict by then, and ends the actor. The class is pickled by value, and reaches raygpu through `shipped` alone.
    """
    check, finish, check_failed = shipped(worker.check), shipped(worker.end_trial), shipped(worker.CheckFailed)
    raygpu_error, give_up = shipped(RayGpuError), shipped(worker.give_up)
    base: Any = trainable
    if is_algorithm(trainable):
        from raygpu.rllib._guarded import for_trial

        base = for_trial(trainable)

    verdicts, leftovers, fresh_process = shipped(worker.last_verdicts), shipped(Leftovers), FRESH_PROCESS
    is_function, early = issubclass(trainable, FunctionTrainable), EARLY_REPORTS

    def progress(trial: Any) -> int:
        """Reports from this process: a resumed trial's `training_iteration` counts the earlier ones too."""
        return int(getattr(trial, "_iterations_since_restore", 0))

    def has_reported(trial: Any) -> bool:
        if getattr(trial, "_restored", False):  # it may have had no work left
            return progress(trial) > early
        return progress(trial) > 0 or getattr(trial, "_last_training_result", None) is not None

    class Checked(base):  # type: ignore[misc]
        def __init__(self, *args: Any, raygpu_plan: Any, raygpu_prepare: Any = (), **kwargs: Any) -> None:
            self._raygpu_plan, self._raygpu_started = raygpu_plan, False
            self._raygpu_leftovers = leftovers(keeps_state=not is_function)
            if check(raygpu_plan, functools.partial(progress, self)):
                return
            for prepare in raygpu_prepare:
                prepare()
            try:
                super().__init__(*args, **kwargs)
            except check_failed:  # in a learner or env runner
                return
            except raygpu_error as error:
                give_up(raygpu_plan, error)
                return
            self._raygpu_started = True

        def raygpu_verdicts(self) -> Any:
            return verdicts()

        def reset(self, *args: Any, **kwargs: Any) -> Any:
            """Returns Ray's answer or FRESH_PROCESS, and events. Posting those would cost more than all the rest."""
            events: list[Any] = []
            finish(conclusive=has_reported(self), tell=events.append)
            self._iterations_since_restore = 0
            # A function holds its tensors until the reset ends its thread. A class's reset runs the user's code.
            if is_function and not super().reset(*args, **kwargs):
                return False, events
            self._last_training_result = None
            if self._raygpu_leftovers.are_too_large():
                self.stop()
                return fresh_process, events
            failed = check(self._raygpu_plan, functools.partial(progress, self))
            return bool(failed or is_function or super().reset(*args, **kwargs)), events + verdicts()

        def stop(self) -> None:
            finish(conclusive=has_reported(self))
            if self._raygpu_started:
                super().stop()

    return named_like(trainable, Checked)
