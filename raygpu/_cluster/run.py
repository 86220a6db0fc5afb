"""One run, from its driver: connect, plan, admit, and at the end release everything and write the report."""

from __future__ import annotations

import atexit
import contextlib
import gc
import weakref
from collections.abc import Iterator
from types import TracebackType

import ray

from raygpu._check import worker
from raygpu._check.mailbox import Mailbox
from raygpu._cluster import fit, settings, start
from raygpu._cluster.claiming import claim_idle
from raygpu._cluster.fit import Request
from raygpu._cluster.journal import Journal
from raygpu._cluster.pool import Pool
from raygpu._cluster.settings import Settings, accelerator_in
from raygpu._cluster.supervisor import Supervisor, Terms
from raygpu._devices import nvml
from raygpu.errors import RayGpuError, fault

_owners: dict[Run, weakref.ref[object]] = {}


def _close_dropped() -> None:
    """An algorithm that was dropped without `stop()` must not keep its cards from the next run."""
    if _owners:
        gc.collect()
    for run in [run for run, owner in _owners.items() if owner() is None]:
        run.close()
        _owners.pop(run, None)


def held_by_open_runs() -> Iterator[tuple[str, str | None, float]]:
    """The node id, UUID and share of each card."""
    for attempt in (attempt for run in _owners if run.is_live for attempt in run.journal.report.attempts):
        if attempt.started and attempt.end is None:
            yield from ((attempt.node_id, card.uuid, attempt.share) for card in attempt.cards)


class Run:
    """A context manager. Nothing touches Ray before `connect`."""

    pool: Pool
    mailbox: Mailbox

    def __init__(self, chosen: Settings) -> None:
        self.settings = chosen
        self.spec = chosen.spec
        self.journal = Journal(self.spec)
        self.on_cpu = False
        """Whether the run has fallen back."""
        self.interrupted = False
        self.last_error: BaseException | None = None
        """For a run that outlives its call: how its latest step ended."""
        self.cleanup = contextlib.ExitStack()
        self.on_close = contextlib.ExitStack()
        """Unlike `cleanup`, this runs even when Ray has gone."""
        self._job: tuple[str, str] | None = None
        self._cap: int | None = None
        self._share: float | None = None
        self._admitted: set[tuple[Request, int]] = set()
        settings.flags.guarded += 1

    def connect(self) -> None:
        start.ensure_running(self.spec)
        _close_dropped()
        self._job = start.job()
        self.mailbox = Mailbox()
        self.cleanup.callback(self.mailbox.close)
        self.pool = Pool(self.spec)
        self.cleanup.callback(self.pool.close)
        for finding in filter(None, [nvml.old_binding(), *self.pool.warnings]):
            self.journal.warn([finding])

    def outlive_call(self, owner: object) -> None:
        """Stay open until `close`, or until the owner is found dropped, or this process or its trial ends."""
        _owners[self] = weakref.ref(owner)
        self.cleanup.callback(_owners.pop, self)
        atexit.register(self.close)
        self.cleanup.callback(atexit.unregister, self.close)
        worker.at_stop.append(self.close)
        self.cleanup.callback(worker.at_stop.remove, self.close)

    @property
    def is_live(self) -> bool:
        """Whether the Ray that this run began on is still there. When it goes, so does all that the run held."""
        return ray.is_initialized() and self._job == start.job()

    def gpus(self, setting: float | str | None) -> float:
        """What a worker gets, given the settled `gpus_per_worker`."""
        if self.on_cpu:
            return 0
        if not isinstance(setting, str):
            return 1 if setting is None else setting
        if self._share is None:
            self._gather(Request([settings.with_accelerator({"GPU": 1}, self.spec.accelerator_type)]))
            self._share, cap = self.pool.packing()
            self._cap = cap or None
        return self._share

    def fill(self, bundle: fit.Bundle, selector: fit.Selector | None = None, strategy: str = "PACK") -> int:
        """How many workers `num_workers="all"` comes to. At least one, so that a misfit gets explained."""
        if not bundle.get("GPU"):
            return 1
        self._gather(Request([bundle], selectors=[selector] if selector else ()))
        return max(fit.slots(self.pool.nodes(), bundle, selector, strategy), 1)

    def _gather(self, one: Request) -> None:
        """Get hold of the cards that "auto" and "all" are worked out from. A cluster may have to grow its first."""
        if fit.misfit(one, self.pool.nodes()) and self.pool.can_grow():
            with contextlib.closing(Supervisor(self.terms, self.journal)) as supervisor:
                supervisor.obtain(one)
                self.pool.refresh()
        self._claim_idle(one, None)

    def admit(self, request: Request, copies: int | None = 1) -> None:
        """Raise if a request can never fit. `copies` of it are to run at once; None if that is unlimited."""
        if (key := (request, len(self.pool.causes))) in self._admitted:
            return
        if request.gpus:
            if model := next(filter(None, map(accelerator_in, request.bundles)), None):
                self.pool.narrow(model=model)
            self._claim_idle(request, copies)
        self.pool.admit(request)
        self._admitted.add(key)

    def _claim_idle(self, request: Request, copies: int | None) -> None:
        lines = claim_idle(self.pool, request, copies)
        for line in lines:
            self.journal.say(line)
        if lines and self.pool.claimed and settings.flags.on_claim:
            settings.flags.on_claim(self.pool.claimed.ids.get(ray.get_runtime_context().get_node_id(), ()))

    def refuse_waiting_for_ourselves(self, request: Request, pool: Pool) -> None:
        """Running a notebook's cell again must not wait for ever on the algorithm that it made last time."""
        held = [{"GPU": share} for node_id, uuid, share in held_by_open_runs() if pool.offers(node_id, uuid)]
        gpus = [{"GPU": each["GPU"]} for each in request.bundles if each.get("GPU")]
        if held and gpus and fit.misfit(Request([*held, *gpus]), pool.nodes()) and not pool.can_grow():
            found = f"earlier algorithms in this process hold too much of {pool.description()}."
            raise fault(
                "insufficient-resources", found, "call their stop(), or give each a share (gpus_per_worker=0.5)."
            )

    def falls_back(self, error: RayGpuError) -> bool:
        """Switch to the CPU, with a warning, if the spec allows that and this error calls for it."""
        if self.on_cpu or self.spec.fallback != "cpu" or not error.no_usable_gpu:
            return False
        self.on_cpu = True
        self.journal.warn(list(error.findings), 'The run goes on with the CPU, as fallback="cpu" allows.')
        return True

    def announce(self, who: str, gpus: float, remark: str = "") -> None:
        """Log the plan, in one line."""
        where = f"with {settings.gpus_text(gpus)} each, on {self.pool.description()}" if gpus else "on the CPU"
        if not (gpus or remark or self.on_cpu) and self.spec.device_ids:
            remark = ", as was chosen, so device_ids does not apply"
        self.journal.run.plan = f"{who} {where}{remark}."
        self.journal.say(self.journal.run.plan)

    @property
    def terms(self) -> Terms:
        return Terms(self.spec, self.pool, self.mailbox, self._cap)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(error)

    def close(self, error: BaseException | None = None) -> None:
        if self.journal.run.end is not None:
            return
        try:
            if self.is_live:
                self.cleanup.close()
        except RayGpuError as late:
            if error is None:
                error = late
                raise
        finally:
            self.on_close.close()
            self.journal.close(error or self.last_error, interrupted=self.interrupted)
