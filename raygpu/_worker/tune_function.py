"""Noticing that a Tune function asks for its checkpoint, however it has imported `get_checkpoint`."""

from __future__ import annotations

import functools
from typing import Any

from raygpu._ray import hooks
from raygpu._worker import work

SESSION = "ray.train._internal.session:_TrainSession"


@functools.cache
def watch_checkpoints() -> None:
    """`get_checkpoint` alone reads this attribute."""

    def read(session: Any) -> Any:
        work.asked_for_checkpoint()
        return vars(session)["loaded_checkpoint"]

    def write(session: Any, checkpoint: Any) -> None:
        vars(session)["loaded_checkpoint"] = checkpoint

    hooks.find(SESSION).loaded_checkpoint = property(read, write)
