"""Small facts that all of a cluster's processes share, in Ray's own key-value store."""

from __future__ import annotations

import json
from typing import Any

from ray.experimental import internal_kv

NAMESPACE = "raygpu"
HOOKS = tuple(f"{internal_kv.__name__}:_internal_kv_{verb}" for verb in ("get", "put", "del"))


def get(key: str) -> Any:
    """None if nothing is stored."""
    return json.loads(internal_kv._internal_kv_get(key, namespace=NAMESPACE) or "null")


def put(key: str, value: object) -> None:
    internal_kv._internal_kv_put(key, json.dumps(value), namespace=NAMESPACE)


def first(key: str, value: object) -> Any:
    """Store the value, unless one is there already. Returns the one that holds."""
    was_there = internal_kv._internal_kv_put(key, json.dumps(value), overwrite=False, namespace=NAMESPACE)
    return get(key) if was_there else value


def delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=NAMESPACE)
