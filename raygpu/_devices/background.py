"""Calls into the driver that may never return."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def in_background(call: Callable[[], _T], timeout_s: float) -> Future[_T]:
    """Wait this long for a call in a thread of its own. An executor's thread would keep the process from exiting."""
    result: Future[_T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    (thread := threading.Thread(target=run, name="raygpu-driver-call", daemon=True)).start()
    thread.join(timeout_s)
    return result
