"""`ray.train.huggingface.transformers`, unchanged."""

from typing import TYPE_CHECKING

from raygpu._mirror import mirror

if TYPE_CHECKING:
    from ray.train.huggingface.transformers import *  # noqa: F403

mirror(__name__)
