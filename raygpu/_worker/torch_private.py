"""What raygpu needs from torch, Lightning and LightGBM, and they have no public API for. No call starts CUDA."""

from __future__ import annotations

import sys
from collections.abc import Callable

LIGHTNING_LAUNCHER = "_SubprocessScriptLauncher"


def lightgbm_library() -> str:
    return str(sys.modules["lightgbm"].basic._LIB._name)


def when_cuda_starts(callback: Callable[[], None]) -> None:
    sys.modules["torch"].cuda._lazy_call(callback)


def architectures() -> tuple[str, ...]:
    """The public get_arch_list() would initialise the driver. A CPU build has no such call."""
    return tuple((getattr(sys.modules["torch"]._C, "_cuda_getArchFlags", lambda: None)() or "").split())


def has_primary_context(ordinal: int) -> bool:
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(ordinal))
