"""`ray.train`, with a `ScalingConfig` that knows whether `use_gpu` was said."""

from typing import TYPE_CHECKING

from raygpu._mirror import mirror
from raygpu.train._scaling import ScalingConfig as ScalingConfig

if TYPE_CHECKING:  # last, as a type checker keeps the first meaning of a name
    from ray.train import *  # type: ignore[assignment]  # noqa: F403

mirror(__name__)
