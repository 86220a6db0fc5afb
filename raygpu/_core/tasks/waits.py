"""Which waits of a job's calls are named, and with which holders. A queue behind the job's own tasks is not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from raygpu._core import capacity
from raygpu._core.capacity import Request
from raygpu._core.events import Emit, Said
from raygpu._core.session import Session
from raygpu._core.tasks.attempts import Attempts
from raygpu._core.tasks.messages import Began
from raygpu._core.tasks.permits import Entry
from raygpu._core.tasks.reservations import Reservations
from raygpu._core.waiting import BUSY_FIX, Patience
from raygpu.errors import RayGpuError, fault, listed

_OWN_JOB_S = 3.0  # an actor that was dropped a moment ago may still be ending
_SELF_WAIT_S = 5.0


class Waits:
    def __init__(self, session: Session, emit: Emit, attempts: Attempts, reservations: Reservations) -> None:
        self._session, self._cluster, self._emit = session, session.cluster, emit
        self._attempts, self._reservations = attempts, reservations
        self._patience: dict[str, Patience] = {}

    def holders(self) -> str:
        """A sentence on what the job's own tasks, actors and groups hold. Empty if they hold nothing."""
        gpus: dict[str, float] = defaultdict(float)
        for began in self._attempts.running():
            gpus[began.label] += began.gpus
        reserved: dict[str, float] = defaultdict(float)
        for each in self._reservations.by_id.values():
            reserved[each.call.label] += each.gpus * bool(each.loads)
        held = {label: max(gpus[label], reserved[label]) for label in {**gpus, **reserved}}
        parts = [f"{label} holds {amount:g} GPU{'s' * (amount > 1)}" for label, amount in held.items() if amount]
        return f"In this job, {listed(parts, 4)}." if parts else ""

    def refuse_if_endless(self, entry: Entry) -> None:
        """For a caller that waits for its permit. It cannot end what holds the GPUs while it does."""
        waited_s = self._session.clock.monotonic() - entry.since
        if entry.is_blocking and entry.is_held_up_by_own_job and waited_s > _OWN_JOB_S:
            call = entry.call
            allowed = self._cluster.gpus.description(call.request)
            found = (
                f"{call.label} needs {call.request}, and may use only {allowed}. {self.holders()} "
                "Work that is pinned to some of a cluster's GPUs cannot wait for those in Ray's queue."
            )
            fix = "use a group only once its ready() has resolved" if call.kind == "group" else "end those first"
            raise fault("insufficient-resources", found, f"{fix}, or start Ray with only the allowed GPUs.")

    def look(self, entries: Collection[Entry]) -> list[tuple[Entry, RayGpuError]]:
        """Call this once a second. Returns the entries whose wait has timed out, each with its error."""
        running, expired = self._attempts.running(), []
        self._name_self_waits(entries, running)
        waiting = {each.call.label: each for each in entries if self._is_waiting(each, entries, running)}
        self._patience = {label: each for label, each in self._patience.items() if label in waiting}
        for label, entry in waiting.items():
            try:
                self._spend(entry)
            except RayGpuError as error:
                alike = (each for each in entries if each.call.label == label)
                expired += [(each, error) for each in alike if (each.permit is None) == (entry.permit is None)]
        return expired

    def _is_waiting(self, entry: Entry, entries: Collection[Entry], running: Collection[Began]) -> bool:
        call = entry.call
        if any(not each.is_actor for each in running) and not (entry.permit is None and entry.is_blocking):
            return False
        if entry.permit is None:
            return True
        if call.kind == "group" or call.is_in_group:
            return False
        submitted = sum(each.count for each in entries if each.call.label == call.label)
        if submitted <= sum(each.label == call.label for each in running):
            return False
        if entry.reservation:
            return sum(entry.reservation.loads.values()) > entry.reservation.gpus and not entry.reservation.is_pool
        return self._cluster.admission.is_queued_in_ray(call.request)  # or its process may only be slow to start

    def _spend(self, entry: Entry) -> None:
        """A pool may have more actors than GPUs, and work well with those that it gets. That is said once."""
        session, label = self._session, entry.call.label

        def is_surplus() -> bool:
            is_beside_its_like = any(each.label == label for each in self._attempts.running())
            return bool(entry.reservation or (entry.permit and is_beside_its_like))

        def say(notice: Said) -> None:
            if is_surplus():
                session.running.once(f"surplus {label}", notice)
            else:
                self._emit(notice)

        patience = self._patience.setdefault(label, Patience(session.spec.wait_timeout_s, say, session.clock))
        may_expire = not (is_surplus() or self._cluster.placer.is_steering)
        patience.spend(
            lambda: f"{label} {self._cluster.admission.shortage(entry.call.request)}", BUSY_FIX, may_expire=may_expire
        )

    def _name_self_waits(self, entries: Collection[Entry], running: Collection[Began]) -> None:
        """It is no error, since a task may submit more work and return without waiting for it."""
        now = self._session.clock.monotonic()
        old = [each for each in entries if now - each.since > _SELF_WAIT_S and not each.call.is_in_group]
        submitters = {each.wanted.process for each in old}
        holders = [each for each in running if each.process in submitters]
        for entry in (each for each in old if any(holder.process == each.wanted.process for holder in holders)):
            request = entry.call.request
            together = Request([*({"GPU": each.gpus} for each in holders), *request.bundles])
            if capacity.misfit(together, self._cluster.gpus.nodes(request)):
                if self._cluster.admission.must_grow_for(together):
                    continue
                names = listed(list(dict.fromkeys(each.label for each in holders)))
                text = (
                    f"{entry.call.label} needs {request}, which cannot fit beside the GPUs held by {names}, which has "
                    "asked for it. If that waits for it, it waits for ever. Give it fewer GPUs, or none."
                )
                self._session.running.once(f"self-wait {names}", Said(text))
