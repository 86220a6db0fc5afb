"""The rules that join a GpuSpec to Ray's own configs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from raygpu._devices.mask import MASK
from raygpu._driver.context import driver
from raygpu.errors import RayGpuError, fault
from raygpu.spec import GpuSpec, Resources, as_spec

TASK_FIELDS = "check if_unused max_retries check_timeout_s memory_wait_s wait_timeout_s".split()
"""Those of a spec that apply to plain tasks and actors, which say for themselves what they need."""
CHOSEN_ZERO = -0.0
"""Zero GPUs that the user wrote in an RLlib config. It survives copying, and adds nothing to a checkpoint."""


def is_chosen_zero(value: object) -> bool:
    return repr(value) == repr(CHOSEN_ZERO)


def conflict(found: str, fix: str) -> RayGpuError:
    return fault("conflicting-settings", found, fix)


class Settings:
    """A run's spec, and the means to settle a field that Ray's config may have said too."""

    def __init__(self, resources: Resources, forced: Mapping[str, Any] | None = None) -> None:
        self.spec = as_spec(resources)
        self._forced = driver.flags.values if forced is None else forced
        if self._forced:
            own = self.spec.model_dump(exclude_defaults=True)
            self.spec = GpuSpec(**{**own, **self._forced})
            for name, value in self.spec.model_dump(include={*self._forced}).items():
                if own.get(name, value) != value:
                    driver.flags.overrode(name, f"{name}={own[name]!r}")

    def settle(self, name: str, theirs: Any, said_as: str) -> Any:
        """The value of a field, or None. `theirs` is Ray's setting, None if unsaid; `said_as` quotes it."""
        ours = getattr(self.spec, name)
        if ours is None or theirs is None or ours == theirs:
            return theirs if ours is None else ours
        if name not in self._forced:
            raise conflict(f"the spec says {name}={ours!r}, but {said_as}.", "say it in one place only.")
        driver.flags.overrode(name, said_as)
        return ours

    def refuse(self, name: str, reason: str, fix: str) -> None:
        """Refuse a field that means nothing to this kind of run."""
        if (value := getattr(self.spec, name)) is not None:
            raise conflict(f"the spec says {name}={value!r}, but {reason}.", fix)


def refuse_misspelt(names: Iterable[str]) -> None:
    """Ray takes {"gpus": 1} for a custom resource, and waits for ever for a node that has it."""
    for name in names:
        if name not in ("GPU", "CPU") and (match := re.fullmatch(r"(?:num_)?([cg]pu)s?", name, re.IGNORECASE)):
            raise conflict(
                f"Ray takes {name!r} for a custom resource that no node has.",
                f'write "{match[1].upper()}", or set {match[1].lower()}s_per_worker in the spec.',
            )


def refuse_mask_in(runtime_env: Mapping[str, Any] | None, where: str) -> None:
    if (mask := ((runtime_env or {}).get("env_vars") or {}).get(MASK)) is not None:
        raise fault(
            "bad-mask",
            f"{where} sets {MASK}={mask!r}. Ray's accounting does not see that, so cards would be booked twice.",
            "take it out, and name the cards in device_ids.",
        )
