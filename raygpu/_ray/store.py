"""Small facts that all of a cluster's processes share, in Ray's own key-value store."""

from __future__ import annotations

import json
from typing import Any

from ray.experimental import internal_kv

NAMESPACE = "raygpu"
_firsts: dict[str, Any] = {}  # a cache, by keys that hold a node id and so mean the same on any cluster


def get(key: str) -> Any:
    """None if nothing is stored."""
    return json.loads(internal_kv._internal_kv_get(key, namespace=NAMESPACE) or "null")


def put(key: str, value: object) -> None:
    internal_kv._internal_kv_put(key, json.dumps(value), namespace=NAMESPACE)


def put_bytes(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=NAMESPACE)


def get_bytes(key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=NAMESPACE)
    return value


def first(key: str, value: object = None) -> Any:
    """Store the value, unless one is there already. Returns the one that holds, which never changes."""
    if key not in _firsts:
        if value is not None:
            internal_kv._internal_kv_put(key, json.dumps(value), overwrite=False, namespace=NAMESPACE)
        if (stored := get(key)) is not None:
            _firsts[key] = stored
    return _firsts.get(key)


def keys(prefix: str) -> list[str]:
    """What follows the prefix in each."""
    return [key.decode().removeprefix(prefix) for key in internal_kv._internal_kv_list(prefix, namespace=NAMESPACE)]


def delete(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=NAMESPACE)
