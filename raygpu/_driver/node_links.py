"""`raygpu doctor --deep --address`: an all-reduce across the nodes, and the search for why it fails."""

from __future__ import annotations

import socket
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
import ray

from raygpu._core.links import AllReduce, Links, Remedy, examine
from raygpu._ray.shipping import call_on
from raygpu._worker.checking import all_reduce, deep
from raygpu._worker.checking.all_reduce import Ranks
from raygpu._worker.checking.doctor import NodeHealth, Progress

_START_S = 120.0  # for a worker to start and import torch
_MOST_INTERFACES = 6


def across_nodes(
    results: Mapping[str, NodeHealth], nodes: Mapping[str, Mapping[str, Any]], timeout_s: float, progress: Progress
) -> Links | None:
    """A node whose own links have failed takes part with one GPU. `nodes` are as in `ray.nodes()`."""
    entries = {
        node_id: [row.entry for row in rows][: 1 if health.links and health.links.finding else None]
        for node_id, health in results.items()
        if (rows := deep.for_links(health))
    }
    if len(ids := list(entries)) < 2:
        return None
    addresses = {each: nodes[each]["NodeManagerAddress"] for each in ids}

    def start(group: Sequence[str], variables: Mapping[str, str], limit_s: float) -> list[Any]:
        store = addresses[group[0]], ray.get(call_on(group[0], _free_port), timeout=_START_S)
        sizes = [len(entries[each]) for each in group]
        parts = [Ranks(entries[each], store, sum(sizes[:n]), sum(sizes)) for n, each in enumerate(group)]
        return [call_on(n, all_reduce.run, [part], variables, limit_s) for n, part in zip(group, parts, strict=True)]

    def attempt(groups: Sequence[Sequence[int]], variables: Mapping[str, str]) -> list[AllReduce]:
        limit_s = all_reduce.limit_s(timeout_s, is_pair=len(groups[0]) < len(ids))
        started = [start([ids[n] for n in group], variables, limit_s) for group in groups]
        deadline = time.monotonic() + _START_S + 2 * limit_s
        return [
            all_reduce.worst([ray.get(f, timeout=max(deadline - time.monotonic(), 0))[0] for f in each])
            for each in started
        ]

    progress(0, 1, "Testing the links between the nodes")
    hosts = Counter(results[each].machine.host for each in ids)
    names = [f"{host} ({i[:8]})" if hosts[host := results[i].machine.host] > 1 else host for i in ids]
    try:
        interfaces = ray.get([call_on(each, _interfaces) for each in ids], timeout=_START_S)
        remedies = _remedies(interfaces, is_one_machine=len(set(addresses.values())) == 1)
        return examine(names, attempt, remedies, lambda text: progress(0, 1, f"A link between nodes fails: {text}"))
    except ray.exceptions.RayError as error:
        return Links(names, AllReduce(f"a node stopped answering ({type(error).__name__})."))


def _free_port() -> int:
    with socket.socket() as each:
        each.bind(("", 0))
        return int(each.getsockname()[1])


def _interfaces() -> list[str]:
    """Those that are up, and have an address."""
    states = psutil.net_if_stats()
    named = (n for n, own in psutil.net_if_addrs().items() if any(each.family == socket.AF_INET for each in own))
    return [name for name in named if name in states and states[name].isup]


def _remedies(interfaces: Sequence[Sequence[str]], *, is_one_machine: bool) -> list[Remedy]:
    shared = [name for name in interfaces[0] if all(name in each for each in interfaces)]
    names = [name for name in shared if is_one_machine or name != "lo"][:_MOST_INTERFACES]
    cause = "NCCL picks a network interface on which the nodes cannot reach each other."
    by_interface = [Remedy({"NCCL_SOCKET_IFNAME": name}, cause) for name in names]
    no_infiniband = all_reduce.NO_INFINIBAND
    both = [
        Remedy({**each.variables, **no_infiniband.variables}, f"{cause} {no_infiniband.cause}") for each in by_interface
    ]
    return [*by_interface, no_infiniband, *both]
