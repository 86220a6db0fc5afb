"""Which waits of calls are worth a line. A queue behind the job's own tasks is not."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from raygpu._core.capacity import Request
from raygpu._core.events import Emit, Said
from raygpu._core.ports import Clock
from raygpu._core.tasks.calls import Call
from raygpu._core.tasks.entries import Entries
from raygpu._core.waiting import BUSY_FIX, Patience

if TYPE_CHECKING:
    from raygpu._core.session import Session

_LOOK_S = 1.0


class Waits:
    def __init__(self, session: Session, entries: Entries, emit: Emit, clock: Clock) -> None:
        self._session, self._entries, self._emit, self._clock = session, entries, emit, clock
        self._patience: dict[Request, Patience] = {}
        self._next_look: dict[Request, float] = {}

    def reset(self, request: Request) -> None:
        self._patience.pop(request, None)

    def keep(self, requests: set[Request]) -> None:
        """Forget the waits for all others."""
        self._patience = {request: each for request, each in self._patience.items() if request in requests}
        self._next_look = {request: each for request, each in self._next_look.items() if request in requests}

    def spend(self, call: Call) -> None:
        """Call it again and again for the first call that waits with a request. Raises `wait-timeout`."""
        request, session, now = call.request, self._session, self._clock.monotonic()
        if now < self._next_look.setdefault(request, now + _LOOK_S):
            return
        self._next_look[request] = now + _LOOK_S
        running = [each.call for each in self._entries.all("running")]
        if any(each.kind == "task" for each in running) or self._is_starting(request):
            self.reset(request)
            return
        # A pool may have more actors than cards, and work well with those that it gets.
        is_surplus = any(each.label == call.label for each in running)
        patience = self._patience.setdefault(
            request, Patience(session.spec.wait_timeout_s, self._sayer(call), self._clock)
        )
        may_expire = not (is_surplus or session.cluster.placer.is_steering)
        patience.spend(lambda: f"{call.label} {session.cluster.shortage(request)}", BUSY_FIX, may_expire=may_expire)

    def _is_starting(self, request: Request) -> bool:
        """A process may take minutes to get its runtime_env and import the code."""
        return bool(self._entries.at("released", request)) and not self._session.cluster.is_queued_in_ray(request)

    def _sayer(self, call: Call) -> Callable[[Said], None]:
        def say(notice: Said) -> None:
            if any(each.call.label == call.label for each in self._entries.all("running")):
                self._session.running.once(f"surplus {call.label}", notice)
            else:
                self._emit(notice)

        return say
