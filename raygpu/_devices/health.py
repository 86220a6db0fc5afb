"""What NVML newly shows of a card that is in use. A sign only calls for a kernel, which decides."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from raygpu._devices import nvml
from raygpu._devices.nvml import Card, pynvml, query

# The numbers of nvml.h, which an older binding has no names for.
_XID_EVENT, _RECOVERY_ACTION_FIELD = 0x8, 230
_HARDWARE_SLOWDOWN = 0x8 | 0x40 | 0x80  # general, thermal, power brake
_ACTIONS = {1: "reset the GPU", 2: "reboot the node", 3: "drain peer traffic", 4: "drain and reset"}

# NVIDIA's Xid catalogue puts these down to the application: a bad address, say, or a killed process.
_APPLICATION_XIDS = (13, 31, 43, 45, 68)
_MOST_EVENTS = 100

_ECC, _ACTION = "new uncorrected ECC errors", "the recovery action"
SLOWDOWN = "a hardware slowdown, from heat or the power supply"


class Health:
    """Whatever NVML shows at the first reading is old, and no news. ECC errors count from the card's own figure."""

    def __init__(self, card: Card) -> None:
        self._card = card
        self._events: Any = None
        self._levels: dict[str, int] = {} if card.ecc_errors is None else {_ECC: card.ecc_errors}

    def new_signs(self) -> list[str]:
        try:
            handle = nvml.handle_of(self._card)
        except pynvml.NVMLError as error:
            return ["that the GPU is lost"] if error.value == nvml.GPU_IS_LOST else []
        if handle is None:
            return []
        signs = list(self._xids(handle))
        for sign, level in _levels(handle):
            if level > self._levels.setdefault(sign, level):
                signs.append(f'{sign} "{_ACTIONS.get(level, level)}"' if sign == _ACTION else sign)
            self._levels[sign] = level
        return signs

    def close(self) -> None:
        if self._events:
            query(pynvml.nvmlEventSetFree, self._events)
        self._events = False

    def _xids(self, handle: Any) -> Iterator[str]:
        if self._events is None:
            self._events = query(pynvml.nvmlEventSetCreate) or False
            if self._events:
                query(pynvml.nvmlDeviceRegisterEvents, handle, _XID_EVENT, self._events)
        for _ in range(_MOST_EVENTS if self._events else 0):
            if (event := query(pynvml.nvmlEventSetWait_v2, self._events, 0)) is None:
                return
            if event.eventData not in _APPLICATION_XIDS:
                yield f"Xid {event.eventData}"


def _levels(handle: Any) -> Iterator[tuple[str, int]]:
    """Each count or flag that NVML has for this card, by what a rise in it means."""
    if (errors := nvml.ecc_errors(handle)) is not None:
        yield _ECC, errors
    if rows := query(pynvml.nvmlDeviceGetRemappedRows, handle):
        yield from zip(("a newly remapped row", "a pending row remap", "a failed row remap"), rows[1:], strict=True)
    values = query(pynvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION_FIELD])
    if values and not values[0].nvmlReturn:
        yield _ACTION, values[0].value.uiVal
    if (reasons := query(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)) is not None:
        yield SLOWDOWN, bool(reasons & _HARDWARE_SLOWDOWN)
