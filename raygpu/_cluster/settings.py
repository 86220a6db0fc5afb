"""The rules that join a GpuSpec to Ray's own configs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from raygpu._cluster.log import say
from raygpu._devices.ids import Ids
from raygpu._devices.mask import MASK
from raygpu.errors import RayGpuError, fault
from raygpu.spec import GpuSpec, Resources, as_spec

ACCELERATOR = "accelerator_type:"
ACCELERATOR_AMOUNT = 0.001  # what Ray itself asks for


@dataclass
class Flags:
    """The spec fields that `raygpu run` was given. They override the script's."""

    values: dict[str, Any] = field(default_factory=dict)
    in_trial: Callable[[], None] | None = None
    """With --train-in-tune: what hands the flags on to the trainers inside a trial."""
    in_gpu_trial: Callable[[], None] | None = None
    """What guards an algorithm that is built inside a trial."""
    on_claim: Callable[[Ids], None] | None = None
    """With --device-ids idle: what hears of the cards that a run has claimed on the script's machine."""
    installed: bool = False
    guarded: int = 0
    """How many runs have begun."""
    inherited: dict[str, str | None] = field(default_factory=dict)
    """The mask and the order as they were, before --device-ids narrowed them for the script."""
    _told: set[str] = field(default_factory=set)

    def overrode(self, name: str, said_as: str) -> None:
        cause = (
            f"{flag_for(name)} {self.values[name]}"
            if not self.in_trial or name.endswith("device_ids")
            else "--train-in-tune"
        )
        text = f"{cause} overrides the script, where {said_as}."
        if text not in self._told:
            self._told.add(text)
            say(text)


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


flags = Flags()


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
        self._forced = flags.values if forced is None else forced
        if self._forced:
            own = self.spec.model_dump(exclude_defaults=True)
            self.spec = GpuSpec(**{**own, **self._forced})
            for name, value in self.spec.model_dump(include={*self._forced}).items():
                if own.get(name, value) != value:
                    flags.overrode(name, f"{name}={own[name]!r}")

    def settle(self, name: str, theirs: Any, said_as: str) -> Any:
        """The value of a field, or None. `theirs` is Ray's setting, None if unsaid; `said_as` quotes it."""
        ours = getattr(self.spec, name)
        if ours is None or theirs is None or ours == theirs:
            return theirs if ours is None else ours
        if name not in self._forced:
            raise conflict(f"the spec says {name}={ours!r}, but {said_as}.", "say it in one place only.")
        flags.overrode(name, said_as)
        return ours

    def refuse(self, name: str, reason: str, fix: str) -> None:
        """Refuse a field that means nothing to this kind of run."""
        if (value := getattr(self.spec, name)) is not None:
            raise conflict(f"the spec says {name}={value!r}, but {reason}.", fix)


def accelerator_in(bundle: Mapping[str, float]) -> str | None:
    return next((name.removeprefix(ACCELERATOR) for name in bundle if name.startswith(ACCELERATOR)), None)


def with_accelerator(bundle: Mapping[str, float], accelerator_type: str | None) -> dict[str, float]:
    """The bundle, asking for this model of card and no other."""
    if accelerator_type == accelerator_in(bundle):
        return dict(bundle)
    rest = {name: amount for name, amount in bundle.items() if not name.startswith(ACCELERATOR)}
    return {**rest, f"{ACCELERATOR}{accelerator_type}": ACCELERATOR_AMOUNT} if accelerator_type else rest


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


def gpus_text(gpus: float) -> str:
    return f"{gpus:g} GPU{'s' * (gpus > 1)}"
