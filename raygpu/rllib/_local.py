"""A learner in the driver: reserve its card with Ray, check it in a child, and only then start CUDA here."""

from __future__ import annotations

import contextlib
import math
import os
import time
from dataclasses import dataclass, replace

import ray

from raygpu._check import numbering, probe, worker
from raygpu._check.examine import Examination
from raygpu._check.order import Fault, Order, Seat, Usage
from raygpu._check.usage import EARLY_REPORTS, Meter
from raygpu._cluster import private, steering
from raygpu._cluster.evidence import Evidence
from raygpu._cluster.fit import Request
from raygpu._cluster.pool import Pool
from raygpu._cluster.run import Run, held_by_open_runs
from raygpu._cluster.settings import with_accelerator
from raygpu._cluster.supervisor import NOT_STARTED, Supervisor
from raygpu._devices import libcuda
from raygpu._devices.environment import set_variables
from raygpu._devices.machine import Machine
from raygpu._devices.mask import MASK
from raygpu._devices.nvml import Card
from raygpu.errors import error_for, fault
from raygpu.rllib._config import Plan

_REMOTE_FIX = "use a remote learner (num_workers=1, on the new API stack), or run it under gpu_tuner"


@dataclass
class Seated:
    """A local learner's checked cards, and the watch on whether it uses them."""

    seats: tuple[Seat, ...]
    _order: Order
    _meter: Meter
    _evidence: Evidence
    _iterations: int = 0

    def trained(self) -> None:
        self._iterations += 1
        if self._iterations == EARLY_REPORTS:
            self._tell(final=False)
            self._evidence.raise_if_unused()

    def close(self) -> None:
        self._tell(final=True)
        if self._iterations < EARLY_REPORTS:
            self._evidence.raise_if_unused()

    def _tell(self, *, final: bool) -> None:
        self._evidence.used(Usage(self._order.key, self._order.role, self._meter.read(), final, bool(self._iterations)))


def seat_learner(run: Run, plan: Plan) -> Seated:
    """The cards stay reserved until the run closes."""
    node_id = ray.get_runtime_context().get_node_id()
    machine = numbering.as_the_job_knows(Machine.here(os.environ.get(MASK), run.spec.check_timeout_s))
    tied = libcuda.initialised_uuids()
    if tied and (machine.mask or "").startswith("MIG-"):  # CUDA gives the UUID of a slice's parent
        tied = str(machine.mask).split(",")[: len(tied)]
    pool = _reachable(run.pool, node_id, machine, tied, plan)
    request = Request([with_accelerator({"GPU": plan.gpus}, plan.accelerator_type)])
    run.refuse_waiting_for_ourselves(request, pool)
    if 0 < (job_gpus := private.entrypoint_gpus()) < plan.gpus:
        found = f"the learner needs {plan.gpus:g} GPU, and the job's entrypoint has {job_gpus:g}."
        raise fault(
            "insufficient-resources", found, f"raise --entrypoint-num-gpus, or set gpus_per_worker={job_gpus:g}."
        )
    supervisor = Supervisor(replace(run.terms, pool=pool), run.journal)
    run.cleanup.callback(supervisor.close)

    while True:
        cards = pool.surveys[node_id].cards
        if job_gpus:  # the job holds all that this process can reach, so a reservation would wait for ever
            group, ray_ids = None, _least_taken(pool, node_id)[: math.ceil(plan.gpus)]
        else:
            group = supervisor.obtain(request)
            assert group is not None
            if (place := steering.read_places([(group, 0)])[0]) is None:
                supervisor.placer.give_back(group)
                continue
            ray_ids = place[1]
        order = replace(supervisor.order(plan.gpus), role="local learner", mailbox=None, watch_use=False)
        seats = [Seat(ray_id, ordinal, cards[ray_id]) for ordinal, ray_id in enumerate(sorted(ray_ids))]
        if tied:
            seats = [replace(seat, ordinal=tied.index(seat.card.uuid or "")) for seat in seats]
        opening = worker.opening(order)
        examination = Examination(machine, seats, order.needs)
        faults = _in_child(examination, order, run)
        final = [] if faults else _in_driver(examination, order, pool.usable_cards(node_id), tied)
        outcome = replace(
            opening,
            state="done",
            seats=tuple(seats),
            faults=tuple(faults or final),
            check_s=time.time() - opening.start,
            torch=examination.build.version,
            driver=machine.inventory.driver,
        )
        supervisor.accept(outcome, time.time())
        outcomes = supervisor.outcomes(order.key)
        if final:  # a failed start of CUDA is final for a process, and this one cannot be replaced
            supervisor.evidence.checked(outcomes[0], order.role, 0, started=False)
            raise error_for(
                [each.finding for each in outcomes[0].faults], f"{NOT_STARTED} Restart Python to try again."
            )
        rest_s = supervisor.judge("local learner", outcomes, request)
        if rest_s is None:
            break
        if group:
            supervisor.placer.give_back(group, rest_s=rest_s)
        else:
            time.sleep(rest_s)

    seated = Seated(tuple(seats), order, Meter(seats), supervisor.evidence)
    run.cleanup.callback(seated.close)
    return seated


def _least_taken(pool: Pool, node_id: str) -> list[str]:
    """Ray's ids for the usable cards, beginning with those that no earlier algorithm has."""
    cards, taken = pool.surveys[node_id].cards, [uuid for _, uuid, _ in held_by_open_runs()]
    return sorted((i for i in cards if pool.offers(node_id, cards[i].uuid)), key=lambda i: taken.count(cards[i].uuid))


def _reachable(whole: Pool, node_id: str, machine: Machine, tied: list[str] | None, plan: Plan) -> Pool:
    """The run's cards that RLlib can be pointed at from this process. The old stack always takes the first ones."""
    needed = math.ceil(plan.gpus)
    if tied:
        ids: tuple[int | str, ...] = tuple(tied if plan.new_stack else tied[:needed])
    elif machine.cards:
        ids = tuple(card.uuid or card.id for card in machine.granted())
    else:
        ids = tuple(range(1024))
    pool = whole.narrowed({node_id: ids})
    if pool.card_count() >= needed:
        return pool
    if next(node.resources["GPU"] for node in whole.nodes() if node.id == node_id) < needed:
        found = f"a local learner needs {needed} GPU on the driver's node, and the run may use {whole.description()}."
        raise fault("insufficient-resources", found, f"{_REMOTE_FIX}.")
    cause = "CUDA was already initialised in this process" if tied else f"this process has {MASK}={machine.mask!r}"
    within = machine.listing([card for card in machine.cards if card.uuid in ids])
    raise fault(
        "forbidden-device",
        f"{cause}, so its learner can reach only {within}; the run may use {whole.description()}.",
        f"{_REMOTE_FIX}; or restart Python, and call raygpu before anything touches CUDA (torch.cuda.is_available()).",
    )


def _in_child(examination: Examination, order: Order, run: Run) -> list[Fault]:
    too_full = [] if probe.is_started() else examination.await_memory(lambda n: run.journal.say(f"{order.role} {n}"))
    if order.mode == "off":
        return too_full
    uuids = [seat.card.uuid for seat in examination.seats]
    if any(probe.has_context(seat.ordinal) for seat in examination.seats):
        return []  # CUDA already works here, and an exclusive card would turn a child away
    return examination.in_children([uuid for uuid in uuids if uuid])


def _in_driver(examination: Examination, order: Order, usable: list[Card], tied: list[str] | None) -> list[Fault]:
    """Start CUDA with the learner's cards first, so that plain "cuda" means them, then the run's other cards."""
    own = [str(seat.card.uuid or seat.card.id) for seat in examination.seats]
    mask = ",".join(dict.fromkeys([*own, *(card.uuid for card in usable if card.uuid)]))
    if not tied and len(usable) > len(own) and not libcuda.uuids_under({MASK: mask}):
        mask = ",".join(own)  # one of the others is bad, and would make CUDA fail for good
    undo = set_variables({MASK: ",".join(tied) if tied else mask})  # an older torch counts by the mask even when tied
    try:
        faults = examination.in_process(contextlib.nullcontext, sees_others=False)
    finally:
        undo()
    if not faults:
        import torch

        torch.cuda.set_device(examination.seats[0].ordinal)  # or optimisers would open cuda:0, whichever that is
    return faults
