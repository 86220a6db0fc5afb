"""What Ray prints in the driver about guarded calls. It takes a move for a crash, and counts the spare retries."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from raygpu._core.tasks.dispatcher import Dispatcher
from raygpu._ray import hooks, private

_RETRY = re.compile(
    r"Task (.*) failed\. There are \S+ retries remaining, so the task will be retried\. Error: ?(.*)", re.S
)


class RaysLines:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._excused: set[str] = set()

    def mended(self, line: str) -> str | None:
        moved = list(self._dispatcher.moved)
        if line.startswith("A worker died") and any(each.worker_id in line for each in moved):
            return None
        if not (retry := _RETRY.match(line)):
            return line
        self._excused &= {each.token for each in moved}
        unexcused = [each.token for each in moved if each.call.kind == "task" and each.token not in self._excused]
        if unexcused and not retry[2].strip():
            self._excused.add(unexcused[0])
            return None
        is_guarded = f"task {retry[1].rpartition('.')[2]}" in self._dispatcher.labels
        return f"Task {retry[1]} failed, and is retried if its max_retries allows. {retry[2]}" if is_guarded else line

    @contextlib.contextmanager
    def mending(self) -> Iterator[None]:
        rays = hooks.find(private.PRINT)

        def print_mended(data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            if data.get("pid") == "raylet":
                data = {**data, "lines": list(filter(None, map(self.mended, data["lines"])))}
            if data["lines"]:
                rays(data, *args, **kwargs)

        hooks.put(private.PRINT, print_mended)
        try:
            yield
        finally:
            hooks.put(private.PRINT, rays)
