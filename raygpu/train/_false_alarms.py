"""Two things that Ray Train prints in a healthy run, with or without raygpu. Both are mended in its controller."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

import ray

from raygpu._ray import hooks
from raygpu._ray.quiet import without_restart_alarm
from raygpu.errors import RayGpuError
from raygpu.train import _private


@functools.cache
def mend() -> None:
    for each in _mend_cleaner, _mend_preemption_watcher:
        with contextlib.suppress(RayGpuError):
            each()


def _mend_cleaner() -> None:
    """The cleaner removes the group of a controller that has died, and asks the dashboard once a second if it has.

    With no dashboard it warns each time, and never cleans. The GCS has the same answer, and is always there.
    """
    hooks.require([_private.IS_ALIVE])
    base, (module, _, name) = hooks.find(_private.CLEANER), _private.IS_ALIVE.partition(":")

    class PlacementGroupCleaner(base):  # type: ignore[misc,valid-type] # local, so that its process needs no raygpu
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            def is_alive(actor_id: str, timeout: float) -> bool:
                with contextlib.suppress(ray.exceptions.RayError):  # a GCS that is out of reach tells nothing
                    return bool(ray._private.state.actors(actor_id).get("State", "DEAD") != "DEAD")
                return True

            setattr(sys.modules[module], name, is_alive)
            super().__init__(*args, **kwargs)

    hooks.put(_private.CLEANER, PlacementGroupCleaner)


def _mend_preemption_watcher() -> None:
    """Ray gives that actor restarts and the workers' handles, and then logs an error about the pair."""
    hooks.put(_private.WATCH_PREEMPTION, without_restart_alarm()(hooks.find(_private.WATCH_PREEMPTION)))
