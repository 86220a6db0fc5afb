"""A run never waits for cards in silence, or for longer than wait_timeout_s."""

from __future__ import annotations

from raygpu._core.capacity import Request
from raygpu._core.events import Emit, Said
from raygpu._core.ports import Clock, Cluster
from raygpu.errors import fault

_FIRST_NOTICE_S, _NOTICE_S = 5.0, 30.0
_LEAST_WAIT_S = 3.0  # placing takes a moment even when the cards are free


class Waiting:
    def __init__(self, timeout_s: float | None, cluster: Cluster, emit: Emit, clock: Clock) -> None:
        self._timeout_s, self._cluster, self._emit, self._clock = timeout_s, cluster, emit, clock
        self._since: float | None = None
        self._next_notice = 0.0

    def update(self, request: Request | None) -> None:
        """Call this often, with what the run is stuck on. Raises `wait-timeout`."""
        now = self._clock.monotonic()
        if request is None:
            self._since = None
            return
        self._cluster.verify_limits()
        if self._since is None:
            self._since, self._next_notice = now, now + _FIRST_NOTICE_S
        waited, limit = now - self._since, self._timeout_s
        if limit is not None and waited > max(limit, _LEAST_WAIT_S) and not self._cluster.placer.is_steering:
            fix = "see what holds them (`ray status`), ask for less, or raise wait_timeout_s."
            raise fault("wait-timeout", f"after {limit:g} s, {self._cluster.shortage(request)}", fix)
        if now >= self._next_notice:
            self._next_notice = now + _NOTICE_S
            self._emit(Said(f"waiting for {waited:.0f} s: {self._cluster.shortage(request)}"))
