"""Placement groups that must not outlast their moment, even if the driver is suspended with Ctrl-Z.

While it holds such groups, the driver keeps changing a value in Ray's store. An actor watches that value, and when it
stands still, removes the groups by their names.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import ray
from ray.experimental import internal_kv

from raygpu._ray import private, store
from raygpu._ray.mailbox import on_node

_RENEW_S = 0.5
_LEASE_S = 3.0


class Term:
    """One stretch of holding groups."""

    def __init__(self) -> None:
        self.prefix = f"raygpu-{uuid.uuid4().hex[:12]}-"
        self._numbers = itertools.count()
        self._renewed = time.monotonic()
        self._lapsed = False

    def name(self) -> str:
        """For a new group."""
        return f"{self.prefix}{next(self._numbers)}"

    def renewed(self) -> None:
        self._lapsed, self._renewed = self.has_lapsed, time.monotonic()

    @property
    def has_lapsed(self) -> bool:
        """Whether its groups may have been removed."""
        return self._lapsed or time.monotonic() - self._renewed > _LEASE_S - _RENEW_S


class Lease:
    def __init__(self) -> None:
        self._key = f"lease/{uuid.uuid4().hex}"
        self._actor: Any = None

    @contextlib.contextmanager
    def term(self) -> Iterator[Term]:
        if self._actor is None and not private.is_worker():  # a worker has no terminal to be suspended from
            self._actor = _watcher(self._key)
        term, over = Term(), threading.Event()

        def renew() -> None:
            while not over.wait(_RENEW_S):
                store.put(self._key, [term.prefix, time.time()])
                term.renewed()

        store.put(self._key, [term.prefix, time.time()])
        (thread := threading.Thread(target=renew, name="raygpu-lease", daemon=True)).start()
        try:
            yield term
        finally:
            over.set()
            thread.join()
            store.delete(self._key)
            term.renewed()

    def close(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None


def _watcher(key: str) -> Any:
    namespace, poll_s, lease_s = store.NAMESPACE, _RENEW_S / 2, _LEASE_S

    class RayGpuLease:  # local, so that its process needs no raygpu
        def __init__(self) -> None:
            threading.Thread(target=self.watch, daemon=True).start()

        def watch(self) -> None:
            seen, since = None, time.monotonic()
            while True:
                value = internal_kv._internal_kv_get(key, namespace=namespace)
                if value != seen:
                    seen, since = value, time.monotonic()
                elif value and time.monotonic() - since > lease_s:
                    self.remove(json.loads(value)[0])
                    since = math.inf
                time.sleep(poll_s)

        def remove(self, prefix: str) -> None:
            for entry in ray.util.placement_group_table().values():
                if entry["name"].startswith(prefix) and entry["state"] != "REMOVED":
                    with contextlib.suppress(ValueError):  # the driver has woken, and removed it
                        ray.util.remove_placement_group(ray.util.get_placement_group(entry["name"]))

    return ray.remote(RayGpuLease).options(max_restarts=-1, **on_node(ray.get_runtime_context().get_node_id())).remote()
