"""Makes a module of raygpu's show all the public names of one of Ray's, without listing them."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def mirror(name: str) -> None:
    """Let `raygpu.X` fall back to `ray.X` for every name that it does not define."""
    ours, theirs = sys.modules[name], import_module(name.replace("raygpu", "ray", 1))

    def __getattr__(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        # A submodule of ours goes first, or `train.torch.TorchTrainer` would be Ray's, and unguarded.
        if attribute.isidentifier() and hasattr(ours, "__path__") and find_spec(f"{name}.{attribute}"):
            return import_module(f"{name}.{attribute}")
        return getattr(theirs, attribute)

    names = getattr(theirs, "__all__", None) or [each for each in vars(theirs) if not each.startswith("_")]
    vars(ours).update(__getattr__=__getattr__, __dir__=lambda: sorted({*vars(ours), *dir(theirs)}), __all__=list(names))
