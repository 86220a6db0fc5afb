"""Decoys for plain tasks and actors, which have no group that could be steered ahead of them. See `ports.Decoys`."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ray

from raygpu._core import capacity
from raygpu._core.capacity import Request
from raygpu._core.policy import CardKey
from raygpu._placement import signals, steering
from raygpu._placement.lease import Lease, Term
from raygpu._placement.pool import Pool
from raygpu._ray import private
from raygpu._ray.mailbox import on_node

_QUEUE_S = 0.3  # for a request to reach its node's queue
_INHERIT_S = 10.0


class Decoys:
    others_wait = staticmethod(signals.others_wait)

    def __init__(self, pool: Pool) -> None:
        self._pool, self._lease = pool, Lease()
        self._held, self._usable = contextlib.ExitStack(), contextlib.ExitStack()
        self._request = capacity.one_card()

    def _hosts(self, request: Request) -> list[str]:
        """The nodes on which Ray could place it."""
        nodes = self._pool.all_nodes()
        return [each.id for each in nodes if capacity.slots([each], request.bundles[0], request.selector(0))]

    def are_needed(self, request: Request) -> bool:
        off_limits = self._pool.off_limits(request)
        return bool(wrong := {*off_limits.nodes, *off_limits.cards}) and not wrong.isdisjoint(self._hosts(request))

    def free_gpus(self) -> dict[str, float]:
        return {node_id: each["GPU"] for node_id, each in private.free_resources().items() if each.get("GPU")}

    def free_for(self, request: Request) -> float:
        free = self.free_gpus()
        return sum(free.get(each, 0) for each in self._hosts(request))

    def lay(self, request: Request) -> dict[CardKey, float]:
        self._request, off_limits, hosts = request, self._pool.off_limits(request), self._hosts(request)
        term = self._held.enter_context(self._lease.term())
        self._held.enter_context(steering.lock(term))
        free = {node_id: gpus for node_id, gpus in self.free_gpus().items() if node_id in hosts}
        self._fill({each: free[each] for each in off_limits.nodes if each in free}, term)
        wrong = {each: ids for each, ids in off_limits.cards.items() if each in hosts}
        rooms = steering.lay_decoys(request, wrong, free, self._held, self._usable, term)
        for node_id in free.keys() - wrong.keys() - off_limits.nodes:  # which of its cards are free does not matter
            rooms[node_id] = {f"#{n}": min(free[node_id] - n, 1) for n in range(math.ceil(free[node_id]))}
        return {(node_id, ray_id): room for node_id, cards in rooms.items() for ray_id, room in cards.items()}

    def _fill(self, free: Mapping[str, float], term: Term) -> None:
        """Hold all that is free on these nodes. None of it is usable, so no card has to be read."""
        left = {node_id: capacity.units(gpus) for node_id, gpus in free.items()}
        for size in steering.decoy_sizes(self._request):
            step = capacity.units(size)
            groups = {
                steering.on_node(each, {"GPU": size}, term.name()): each
                for each in left
                for _ in range(left[each] // step)
            }
            self._held.callback(steering.remove, list(groups))
            for group in steering.placed(list(groups), steering.DECOY_WAIT_S) if groups else ():
                left[groups[group]] -= step

    @contextlib.contextmanager
    def inheriting(self, shares: Sequence[Mapping[CardKey, float]]) -> Iterator[None]:
        """Ray would hand the card that a call has just left to its next attempt, sooner than any group could take it.

        Only a request that already waits in the node's own queue comes first, and that has to be an actor's.
        """
        heirs = [_heir(node_id, share) for each in shares for (node_id, _), share in each.items()]
        for heir in heirs:
            self._held.callback(ray.kill, heir)
        futures = {heir.card.remote(): heir for heir in heirs}
        time.sleep(_QUEUE_S * bool(heirs))
        yield
        for future in ray.wait(list(futures), num_returns=len(futures), timeout=_INHERIT_S)[0] if futures else ():
            with contextlib.suppress(ray.exceptions.RayError):
                if self._pool.is_usable(ray.get(future), self._request):
                    ray.kill(futures[future])
        self._usable.close()

    def lift(self) -> None:
        self._usable.close()
        self._held.close()

    def close(self) -> None:
        self.lift()
        self._lease.close()


def _heir(node_id: str, share: float) -> Any:
    class RayGpuDecoy:  # local, so that its process needs no raygpu
        def card(self) -> tuple[str, str]:
            return node_id, str(ray.get_gpu_ids()[0])

    return ray.remote(RayGpuDecoy).options(num_gpus=share, **on_node(node_id)).remote()
