"""The recent faults of this node's GPUs, in the user's state folder. It only advises, so no failure in here raises.

Each GPU has a file of its own, named after its UUID, so nodes can share a home folder.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
import uuid as uuids
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from raygpu._devices.background import in_background
from raygpu._devices.sizes import rough_time
from raygpu.errors import Finding, printable

_T = TypeVar("_T")

KEPT_S = 7 * 86_400
_MOST_FAULTS, _MOST_GPUS, _MOST_TEXT, _MOST_BYTES = 10, 512, 300, 100_000
_PATIENCE_S = 2.0  # the folder may be on a network file system that hangs
_BY_CHANCE, _TOO_OFTEN = ("no-device", "cuda-error", "check-timeout"), 3
CODES = ("device-fault", *_BY_CHANCE)
"""The others say nothing about a particular GPU."""

_late: list[Future[Any]] = []
"""Calls that have not returned in time. The folder is left alone until they have."""


@dataclass(frozen=True)
class PastFault:
    time: float
    code: str
    found: str

    def __str__(self) -> str:
        return f"{self.code} {rough_time(max(time.time() - self.time, 0))} ago"


def is_suspect(faults: Sequence[PastFault]) -> bool:
    """Whether a run had better take another GPU. One failed start of CUDA may have been chance."""
    return any(each.code == "device-fault" for each in faults) or len(faults) >= _TOO_OFTEN


def recent(uuid: str | None) -> Sequence[PastFault]:
    """The oldest first."""
    return _harmlessly(lambda: _read(_path(uuid))) or () if uuid else ()


def has_suspects() -> bool:
    """On any node that shares the folder."""
    return bool(_harmlessly(lambda: any(is_suspect(_read(path)) for path in _folder().glob("*.json"))))


def add(uuid: str | None, finding: Finding) -> None:
    if uuid and finding.code in CODES:
        _harmlessly(lambda: _add(_path(uuid), PastFault(time.time(), finding.code, finding.found[:_MOST_TEXT])))


def _harmlessly(call: Callable[[], _T]) -> _T | None:
    _late[:] = [each for each in _late if not each.done()]
    if _late:
        return None
    with contextlib.suppress(Exception):
        if not (result := in_background(call, _PATIENCE_S)).done():
            _late.append(result)
        return result.result(0)
    return None


def _folder() -> Path:
    import platformdirs

    return platformdirs.user_state_path("raygpu") / "gpu-faults"


def _path(uuid: str) -> Path:
    return _folder() / (re.sub(r"[^\w-]", "-", uuid) + ".json")


def _read(path: Path) -> list[PastFault]:
    """A file that is missing or damaged has none."""
    try:
        with path.open("rb") as file:
            entries = json.loads(file.read(_MOST_BYTES))
        faults = [PastFault(float(e["time"]), printable(e["code"]), printable(e["found"])) for e in entries]
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return []
    return [each for each in faults if abs(time.time() - each.time) < KEPT_S][-_MOST_FAULTS:]


def _add(path: Path, fault: PastFault) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuids.uuid4().hex}")
    draft.write_text(json.dumps([asdict(each) for each in [*_read(path), fault][-_MOST_FAULTS:]]))
    draft.replace(path)
    for rank, each in enumerate(sorted(path.parent.iterdir(), key=os.path.getmtime, reverse=True)):
        if rank >= _MOST_GPUS or time.time() - os.path.getmtime(each) > KEPT_S:
            each.unlink(missing_ok=True)
