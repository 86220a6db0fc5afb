"""Which cards the user has chosen with device_ids and exclude_device_ids, for a run or for the whole job."""

from __future__ import annotations

from dataclasses import dataclass

import ray

from raygpu._check import store
from raygpu._check.order import Excluded, Limit, Pin
from raygpu._devices.ids import DeviceIds, parse_device_ids, parse_excluded_ids


@dataclass(frozen=True)
class Selection:
    device_ids: DeviceIds | None = None
    exclude_device_ids: Pin | None = None

    @property
    def limits(self) -> list[Limit]:
        """Without "idle", which names no card."""
        limits: list[Limit] = [Excluded(self.exclude_device_ids)] if self.exclude_device_ids else []
        return limits if self.device_ids is None or self.device_ids == "idle" else [self.device_ids, *limits]


def set_for_job(selection: Selection) -> None:
    store.put(_key(), [selection.device_ids, selection.exclude_device_ids])


def of_job() -> Selection:
    """What `raygpu.init` was given for a cluster that owns other cards too."""
    allowed, excluded = store.get(_key()) or (None, None)
    return Selection(allowed and parse_device_ids(allowed), excluded and parse_excluded_ids(excluded))


def _key() -> str:
    return f"selection/{ray.get_runtime_context().get_job_id()}"
