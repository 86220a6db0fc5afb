"""A guarded worker's environment after its check: the mask is kept, and settings that come too late are named."""

from __future__ import annotations

import os
from collections.abc import Callable

from raygpu._check import probe
from raygpu._devices import environment
from raygpu._devices.mask import HIP_MASK, MASK, ORDER

KEPT = (MASK, HIP_MASK, ORDER)
# The driver and torch's allocator read these once, when CUDA starts.
_READ_AT_START = """
    PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF PYTORCH_HIP_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING
    CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING CUDA_DEVICE_MAX_CONNECTIONS CUDA_FORCE_PTX_JIT CUDA_CACHE_DISABLE
    CUDA_CACHE_PATH CUDA_CACHE_MAXSIZE CUDA_MPS_PIPE_DIRECTORY CUDA_MPS_ACTIVE_THREAD_PERCENTAGE
    CUDA_MPS_PINNED_DEVICE_MEM_LIMIT CUDA_ENABLE_COREDUMP_ON_EXCEPTION
""".split()


class Watch:
    """`tell` hears once of each variable that is set to no effect."""

    def __init__(self, tell: Callable[[str, str | None], None], *, check_started_cuda: bool) -> None:
        self._tell, self._pid = tell, os.getpid()
        self._told: set[str] = set()
        self._given = {name: os.environ.get(name) for name in KEPT}
        environment.watch(KEPT, self._accept_mask)
        if check_started_cuda:
            environment.watch(_READ_AT_START, self._accept_setting)

    def restore(self) -> None:
        """Put back the mask that Ray gave, for the next trial in this process."""
        environment.set_variables(self._given)

    def _accept_mask(self, name: str, value: str | None, writer: str) -> bool:
        if writer.startswith("ray."):  # Ray shows the ranks of a group each other's cards
            self._given[name] = value
            return True
        if name == ORDER:
            return False  # the worker has the same cards as it expects either way, so there is nothing to tell
        # Handing a child some of the worker's own cards, or none, reaches nothing new.
        own = (self._given[name] or "").split(",")
        if value in ("", "-1") and (probe.is_started() or self._given[MASK] == ""):
            return True
        if value and set(value.split(",")) <= set(own):
            return True
        self._once(name, value)
        return False

    def _accept_setting(self, name: str, value: str | None, writer: str) -> bool:
        if value is not None:
            self._once(name, value)
        return True  # programs that the worker starts do read it

    def _once(self, name: str, value: str | None) -> None:
        if name not in self._told and os.getpid() == self._pid:  # a fork cannot talk to Ray
            self._told.add(name)
            self._tell(name, value)
