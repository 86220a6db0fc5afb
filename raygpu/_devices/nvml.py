"""The cards as NVML, and so `nvidia-smi`, sees them. Any field may be missing; none decides a check."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import pynvml

from raygpu._devices.sizes import rough_size
from raygpu.errors import fault

_T = TypeVar("_T")

DriverState = Literal["ok", "absent", "not-loaded", "mismatch", "unknown"]

HANG_FIX = (
    "see whether `nvidia-smi` hangs too; if so the driver needs a reset. If it is only slow, raise check_timeout_s."
)

_STATES: dict[int, DriverState] = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "absent",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "not-loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "mismatch",
}
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST,)
_MODES = {pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited", pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive"}


@dataclass(frozen=True)
class Holder:
    """A process on a card. Inside a container the pid may be the host's."""

    pid: int
    used: int | None = None
    command: str | None = None

    def __str__(self) -> str:
        details = ", ".join(filter(None, [self.command, rough_size(self.used) if self.used else None]))
        return f"pid {self.pid} ({details})" if details else f"pid {self.pid}"


@dataclass(frozen=True)
class Card:
    index: int | None = None
    uuid: str | None = None
    name: str | None = None
    total: int | None = None
    free: int | None = None
    capability: tuple[int, int] | None = None
    compute_mode: str = "default"
    ecc_errors: int | None = None
    lost: bool = False
    holders: tuple[Holder, ...] = ()
    displays: tuple[Holder, ...] = ()

    @property
    def id(self) -> int | str:
        """What people call it."""
        return self.index if self.index is not None else self.uuid or "?"


@dataclass(frozen=True)
class Inventory:
    state: DriverState
    cards: tuple[Card, ...] = ()
    driver: str | None = None
    cuda: int | None = None
    """The newest CUDA that the driver supports: 12020 is 12.2."""
    error: str | None = None


def inventory(timeout_s: float | None = None) -> Inventory:
    """Read NVML. It ignores the mask, and does not initialise CUDA. Raises `check-timeout`."""
    if (result := _within(timeout_s, _inventory)) is None:
        raise fault("check-timeout", f"the NVIDIA driver did not list its cards within {timeout_s:g} s.", HANG_FIX)
    return result


def refreshed(card: Card, timeout_s: float | None = None) -> Card:
    """The same card, read again if NVML answers."""
    return _within(timeout_s, lambda: _reread(card)) or card


def _within(timeout_s: float | None, read: Callable[[], _T]) -> _T | None:
    """None if it takes too long. Unlike a hung start of CUDA, a hung call to NVML does not hold the GIL."""
    if timeout_s is None:
        return read()
    result: futures.Future[_T] = futures.Future()

    def run() -> None:
        try:
            result.set_result(read())
        except Exception as error:
            result.set_exception(error)

    (thread := threading.Thread(target=run, name="raygpu-nvml", daemon=True)).start()
    thread.join(timeout_s)
    return result.result() if result.done() else None


def _inventory() -> Inventory:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Inventory(_STATES.get(error.value, "unknown"), error=str(error))
    try:
        # A card that has fallen off the bus often gives "Unknown Error". That counts only if another card answers.
        indices = range(_field(pynvml.nvmlDeviceGetCount) or 0)
        cards = tuple(_card(index, (*_LOST, pynvml.NVML_ERROR_UNKNOWN)) for index in indices)
        return Inventory(
            "ok",
            tuple(map(_card, indices)) if all(card.lost for card in cards) else cards,
            _field(pynvml.nvmlSystemGetDriverVersion),
            _field(pynvml.nvmlSystemGetCudaDriverVersion),
        )
    finally:
        _field(pynvml.nvmlShutdown)


def _reread(card: Card) -> Card:
    if card.index is None or card.lost:
        return card
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return card
    try:
        return _card(card.index)
    finally:
        _field(pynvml.nvmlShutdown)


def _field(query: Callable[..., Any], *args: object) -> Any:
    try:
        return query(*args)
    except (pynvml.NVMLError, UnicodeDecodeError):  # WSL2 has returned garbage for names
        return None


def _card(index: int, lost: Collection[int] = _LOST) -> Card:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        return Card(index, lost=error.value in lost)
    memory = _field(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Card(
        index,
        uuid=_field(pynvml.nvmlDeviceGetUUID, handle),
        name=_field(pynvml.nvmlDeviceGetName, handle),
        total=memory.total if memory else None,
        free=memory.free if memory else None,
        capability=_field(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        compute_mode=_MODES.get(_field(pynvml.nvmlDeviceGetComputeMode, handle), "default"),
        ecc_errors=_field(
            pynvml.nvmlDeviceGetTotalEccErrors,
            handle,
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        ),
        holders=_holders(_field(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)),
        displays=_holders(_field(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle)),
    )


def _holders(processes: list[Any] | None) -> tuple[Holder, ...]:
    return tuple(Holder(each.pid, each.usedGpuMemory, _command(each.pid)) for each in processes or ())


def _command(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        # Anyone can name a process, so nothing in the name may reach a terminal as a control code.
        return "".join(filter(str.isprintable, Path(f"/proc/{pid}/comm").read_text(errors="replace")))
    return None
