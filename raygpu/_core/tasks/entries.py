"""The calls that are open, by the stage that each has reached."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from raygpu._core.capacity import Request
from raygpu._core.plan import Launch
from raygpu._core.policy import CardKey
from raygpu._core.tasks.calls import Arrived, Call

Stage = Literal["held", "released", "running", "moving", "over"]
"""A call is held back by its ticket, released into Ray's queue, running, waiting to move, or over."""


@dataclass(eq=False)
class Entry:
    call: Call
    stage: Stage = "over"
    arrival: Arrived | None = None
    launch: Launch | None = None
    moves: int = 0
    not_before: float = 0
    """A card that has just failed gets a rest."""

    @property
    def shares(self) -> dict[CardKey, float]:
        """What its process holds of each card."""
        if self.arrival is None or self.stage not in ("running", "moving"):
            return {}
        return {(self.arrival.node_id, each): min(self.call.request.gpus, 1) for each in self.arrival.ray_ids}


class Entries:
    def __init__(self) -> None:
        self.by_key: dict[str, Entry] = {}
        self.moved: deque[Arrived] = deque(maxlen=1000)
        """The latest processes that were told to end."""
        self._stages: dict[Stage, dict[Request, dict[Entry, None]]] = defaultdict(dict)

    def open(self, call: Call) -> Entry:
        return self.by_key.setdefault(call.key, Entry(call))

    def set(self, entry: Entry, stage: Stage) -> None:
        request, earlier = entry.call.request, self._stages[entry.stage]
        earlier.get(request, {}).pop(entry, None)
        if not earlier.get(request, True):
            del earlier[request]
        entry.stage = stage
        self._stages[stage].setdefault(request, {})[entry] = None

    def drop(self, entry: Entry) -> None:
        self.set(entry, "over")
        del self.by_key[entry.call.key], self._stages["over"][entry.call.request][entry]

    def at(self, stage: Stage, request: Request) -> dict[Entry, None]:
        """Oldest first."""
        return self._stages[stage].get(request, {})

    def all(self, *stages: Stage) -> Iterator[Entry]:
        return (entry for stage in stages for entries in self._stages[stage].values() for entry in entries)

    def requests(self, *stages: Stage) -> list[Request]:
        return list(dict.fromkeys(request for stage in stages for request in self._stages[stage]))
