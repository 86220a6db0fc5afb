"""What raygpu needs from torch and Lightning, and they have no public API for. Neither call starts CUDA."""

from __future__ import annotations

import sys

LIGHTNING_LAUNCHER = "_SubprocessScriptLauncher"


def architectures() -> tuple[str, ...]:
    """The public get_arch_list() would initialise the driver. A CPU build has no such call."""
    return tuple((getattr(sys.modules["torch"]._C, "_cuda_getArchFlags", lambda: None)() or "").split())


def has_primary_context(ordinal: int) -> bool:
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(ordinal))
