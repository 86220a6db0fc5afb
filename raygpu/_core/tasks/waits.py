"""Which waits of calls are worth a line. A queue behind the job's own tasks is not."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from raygpu._core.capacity import Request
from raygpu._core.events import Emit, Said
from raygpu._core.ports import Clock
from raygpu._core.tasks.calls import Call
from raygpu._core.tasks.entries import Entries
from raygpu._core.waiting import BUSY_FIX, Patience

if TYPE_CHECKING:
    from raygpu._core.session import Session

_START_S = 120.0  # for a process to get its runtime_env and import the code


class Waits:
    def __init__(self, session: Session, entries: Entries, emit: Emit, clock: Clock) -> None:
        self._session, self._entries, self._emit, self._clock = session, entries, emit, clock
        self._patience: dict[Request, Patience] = {}
        self._starting_until: dict[Request, float] = {}
        self._room_at = -math.inf
        self._arrived_at: dict[Request, float] = {}

    def made_room(self) -> None:
        self._room_at = self._clock.monotonic()

    def arrived(self, request: Request) -> None:
        self._patience.pop(request, None)
        self._arrived_at[request] = self._clock.monotonic()
        self._starting_until.pop(request, None)

    def starts_at_once(self, request: Request) -> None:
        """A call has been released while Ray had room for it."""
        self._starting_until[request] = self._clock.monotonic() + _START_S

    def spend(self, call: Call) -> None:
        """Call it again and again for the first call that waits with a request. Raises `wait-timeout`."""
        request, session, now = call.request, self._session, self._clock.monotonic()
        running = [each.call for each in self._entries.all("running") if each.arrival]
        made_room = self._arrived_at.get(request, -math.inf) < self._room_at > now - _START_S
        is_starting = self._entries.at("released", request) and (
            made_room or now < self._starting_until.get(request, 0)
        )
        if is_starting or any(each.kind == "task" for each in running):
            self._patience.pop(request, None)
            return

        def reason() -> str:
            return f"{call.label} {session.cluster.shortage(request)}"

        # A pool may have more actors than cards, and work well with those that it gets.
        is_surplus = any(each.label == call.label for each in running)

        def say(notice: Said) -> None:
            if any(each.call.label == call.label for each in self._entries.all("running")):
                session.running.once(f"surplus {call.label}", notice)
            else:
                self._emit(notice)

        patience = self._patience.setdefault(request, Patience(session.spec.wait_timeout_s, say, self._clock))
        patience.spend(reason, BUSY_FIX, may_expire=not (is_surplus or session.cluster.placer.is_steering))

    def keep(self, requests: set[Request]) -> None:
        """Forget the waits for all others."""
        self._patience = {request: each for request, each in self._patience.items() if request in requests}
