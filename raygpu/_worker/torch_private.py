"""What raygpu needs from torch, Lightning and LightGBM, and they have no public API for. No call starts CUDA."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

LIGHTNING_LAUNCHER = "_SubprocessScriptLauncher"


def lightgbm_library() -> str:
    return str(sys.modules["lightgbm"].basic._LIB._name)


def is_started() -> bool:
    """Whether torch has initialised CUDA in this process. Another thread may be in the middle of importing torch."""
    is_initialized = getattr(getattr(sys.modules.get("torch"), "cuda", None), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def when_cuda_starts(callback: Callable[[], None]) -> None:
    sys.modules["torch"].cuda._lazy_call(callback)


def architectures() -> tuple[str, ...]:
    """The public get_arch_list() would initialise the driver. A CPU build has no such call."""
    return tuple((getattr(sys.modules["torch"]._C, "_cuda_getArchFlags", lambda: None)() or "").split())


def has_primary_context(ordinal: int) -> bool:
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(ordinal))


def watch_cuda_start(torch: Any, has_failed: Callable[[str], None]) -> None:
    """Call back with torch's error when CUDA fails to start, also where `is_available()` would only answer False."""
    if not hasattr(torch._C, "_cuda_getDeviceCount"):  # a CPU-only build
        return
    count, start = torch._C._cuda_getDeviceCount, torch._C._cuda_init

    def _cuda_init() -> None:
        try:
            start()
        except RuntimeError as error:
            error.__traceback__ = None
            has_failed(str(error))
            raise

    def _cuda_getDeviceCount() -> int:
        if not (found := int(count())):
            with contextlib.suppress(RuntimeError):
                _cuda_init()
        return found

    torch._C._cuda_getDeviceCount, torch._C._cuda_init = _cuda_getDeviceCount, _cuda_init
