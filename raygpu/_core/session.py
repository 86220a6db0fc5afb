"""One run's session: it admits, places, plans, judges and retries, and falls back to the CPU.

Adapters turn Ray's hooks into calls on it. It lives where the workers are started: the driver, or Train's controller.
"""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from raygpu._core.capacity import Request, one_card
from raygpu._core.events import FROM_SESSION, Check, Emit, Judged, Mailbox, Said, Warned
from raygpu._core.inbox import Inbox
from raygpu._core.plan import MEASURED_SHARE, STALL_WARNING_S, CheckSettings, Launch, Library, Plan
from raygpu._core.policy import Decision, Policy, exonerated
from raygpu._core.ports import Clock, Cluster
from raygpu._core.restarts import Cause, NextStep
from raygpu._core.sweep import Sweep
from raygpu._core.tasks.calls import TaskMailbox
from raygpu._core.tasks.dispatcher import Dispatcher
from raygpu._core.waiting import Waiting
from raygpu._devices.sizes import rough_size
from raygpu.errors import Finding, RayGpuError, Scope, error_for, listed
from raygpu.spec import GpuSpec

_T = TypeVar("_T")

_NOT_STARTED = "Your function was not started. `raygpu doctor` checks every card."
_GRACE_S = 3.0  # for a group's other workers to finish their checks, when one has died
_SPARE_WAIT_S = 15.0
_POLL_S = 0.25


class Session:
    def __init__(
        self, spec: GpuSpec, cluster: Cluster, mailbox: Mailbox, emit: Emit, clock: Clock | None = None
    ) -> None:
        self.spec, self.cluster, self._mailbox, self._emit = spec, cluster, mailbox, emit
        self.clock = clock or Clock()
        self._policy = Policy(spec.max_retries, exhaustive=spec.fallback == "cpu")
        self.waiting = Waiting(spec.wait_timeout_s, cluster, emit, self.clock)
        self._inbox = inbox = Inbox(spec, cluster, mailbox, emit, self.clock, self.defer)
        self._checks, self.running, self.recovery = inbox.checks, inbox.running, inbox.recovery
        self.read, self.accept, self.post = inbox.read, inbox.accept, inbox.post
        self.on_cpu = False
        """Whether the run has fallen back."""
        self.error: RayGpuError | None = None
        """What is about to end the run, and was found where it could not be raised."""
        self.how_to_resume = _NOT_STARTED
        """An error's last line, once a worker has started."""
        self.library: Library = "torch"
        """What the workers are checked with, unless the spec says."""
        self._has_started = False

    # What a unit gets.

    def begin_sweep(self) -> Sweep:
        """For a run whose units are trials."""
        self._inbox.sweep = Sweep(self.spec, self.cluster, self._mailbox, self._emit, self.clock, self.read)
        return self._inbox.sweep

    def begin_calls(self, mailbox: TaskMailbox) -> Dispatcher:
        """For a run whose units are plain tasks and actors."""
        self._inbox.calls = Dispatcher(self, mailbox, self._emit, self.clock)
        return self._inbox.calls

    def gpus(self, setting: float | str | None, accelerator_type: str | None, *, is_alone: bool = True) -> float:
        """What a worker gets, given the settled `gpus_per_worker`. `is_alone`: no other of its unit holds a GPU."""
        if self.on_cpu:
            return 0
        if not isinstance(setting, str):
            return 1 if setting is None else setting
        if self.spec.gpu_memory is None:
            if self._inbox.sweep and is_alone:
                return MEASURED_SHARE
            text = 'only trials with one GPU process each are measured, so "auto" means a whole card for each worker.'
            self.running.once("auto", Said(text))
            return 1
        return self.cluster.share(one_card(accelerator_type), self._await_a_card)

    def fill(self, one: Request) -> int:
        """How many workers `num_workers="all"` comes to. At least one, so that a misfit gets explained."""
        if not one.gpus:
            return 1
        self._await_a_card(one)
        self.cluster.claim_all(one)
        return max(self.cluster.room_for(one), 1)

    def _await_a_card(self, request: Request) -> None:
        """Shares and counts are worked out from the cards, so a cluster that has none has to grow first."""
        if self.cluster.must_grow_for(request):
            self.cluster.placer.give_back(self.waiting.acquire(request))

    def announce(self, who: str, gpus: float, request: Request | None, remark: str = "") -> None:
        """Log the plan, in one line."""
        where = "on the CPU"
        if gpus == MEASURED_SHARE and request and self.spec.gpus_per_worker == "auto" and not self.spec.gpu_memory:
            where = f"packed by what they are measured to need, on {self.cluster.description(request)}"
        elif gpus and request:
            where = f"with {gpus:g} GPU{'s' * (gpus > 1)} each, on {self.cluster.description(request)}"
        elif not (remark or self.on_cpu) and self.spec.device_ids:
            remark = ", as was chosen, so device_ids does not apply"
        self._emit(Said(f"{who} {where}{remark}.", is_plan=True))

    def say(self, text: str) -> None:
        self._emit(Said(text))

    # Errors, and the CPU fallback.

    def with_cpu_fallback(self, run: Callable[[], _T]) -> _T:
        """Call `run`, and once more if its error makes the session fall back to the CPU."""
        with self.deferring():
            return run()
        self.raise_or_fall_back()
        return run()

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """For a hook in which Ray would wrap or retry an error. It is kept in `error`."""
        try:
            yield
        except RayGpuError as error:
            self.defer(error)

    def defer(self, error: RayGpuError) -> None:
        """Keep an error for `raise_error`. The first one is the cause, so it stays."""
        self.error = self.error or error

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error

    def raise_or_fall_back(self) -> bool:
        """Raise the error that was kept, unless it calls for the CPU. Then every unit has to be planned again."""
        if self.error and self.error.no_usable_gpu and self.spec.fallback == "cpu" and not self.on_cpu:
            self.on_cpu, findings, self.error = True, self.error.findings, None
            self._emit(Warned(findings, 'The run goes on with the CPU, as fallback="cpu" allows.'))
            return True
        self.raise_error()
        return False

    # Starting workers.

    def launch(
        self, unit: Hashable, gpus: float, request: Request, place: Request | None = None, **plan: Any
    ) -> Launch:
        """A new plan, with a group if `place` is given. Further arguments are fields of the plan."""
        spec, key = self.spec, plan.pop("key", None) or uuid.uuid4().hex
        group = self.waiting.acquire(place) if place else None
        settings = CheckSettings(spec.gpu_memory, self.cluster.cap(request), spec.memory_wait_s, spec.check_timeout_s)
        settings = replace(settings, library="driver" if spec.check == "driver" else self.library)
        usual = Plan(
            gpus,
            "worker" if spec.check == "driver" else spec.check,
            self.cluster.limits,
            settings,
            isolate=self._policy.isolate,
            watch_use=spec.if_unused != "ignore",
            mailbox=self._mailbox,
            key=key,
            stall_s=spec.stall_timeout_s or STALL_WARNING_S,
        )
        self._inbox.launches[key] = Launch(replace(usual, **plan), request, unit, group=group, placed_as=place)
        return self._inbox.launches[key]

    def start(
        self, launch: Launch, start: Callable[[Launch], Sequence[Check] | None], *, in_group: bool = True
    ) -> Launch:
        """Call `start` with one launch after another, until the checks pass. Returns the launch that did.

        `start` returns the verdicts that it has from the workers, or None if one of them died. A failed launch's
        group is removed, which ends the workers `in_group`. If they run outside it, it stays reserved for a while, so
        that the retry gets another card.
        """
        while True:
            verdicts = start(launch)
            if verdicts is None:
                self.clock.sleep(_GRACE_S)
            if self.passes(launch, verdicts or (), ended=verdicts is None):
                return launch
            self.release(launch, keep_group=not in_group)
            while (in_group or launch.group is None) and self.waiting.is_still_waiting():
                pass
            self.waiting.pause(0)
            launch = self.relaunch(launch)

    @property
    def must_isolate(self) -> bool:
        return self._policy.isolate

    def relaunch(self, launch: Launch) -> Launch:
        """The same again, for one that has been released."""
        own = {name: getattr(launch.plan, name) for name in ("role", "sees_own_cards_only", "mailbox", "watch_use")}
        return self.launch(launch.unit, launch.plan.gpus, launch.request, launch.placed_as, **own)

    def await_checks(self, launch: Launch, are_done: Callable[[], bool], *, until_a_fault: bool = False) -> None:
        """`are_done` waits a moment for the workers' answers. One that is stuck in a CUDA call never gives any."""
        is_over = self._checks.has_failed if until_a_fault else self._checks.is_stuck
        while not are_done() and not is_over(launch.plan.key):
            self.read()

    def may_lack_verdict(self, launch: Launch) -> bool:
        """Whether a worker that is up had better be asked for its verdict."""
        if not self.has_new_verdict(launch):
            self.read()
        return bool(self._inbox.losses or (launch.plan.gpus and not self._checks.has_verdict(launch.plan.key)))

    def has_new_verdict(self, launch: Launch) -> bool:
        """Whether a worker has been checked again, as happens when Ray restarts it."""
        return self._checks.has_verdict(launch.plan.key)

    def has_failed(self, launch: Launch, *, ended: bool = False) -> bool:
        """Whether `passes` would find a fault."""
        return self._checks.has_failed(launch.plan.key, ended=ended)

    def passes(
        self, launch: Launch, verdicts: Sequence[Check] = (), *, ended: bool = False, is_mid_run: bool = False
    ) -> bool:
        """Judge the checks that are over. False calls for a fresh process, and an error ends the run.

        `verdicts` came straight from the workers. With `ended`, the workers are all up or dead. A check that
        `is_mid_run` calls for a restart if it fails, so the log promises no retry.
        """
        if not verdicts or ended:
            self.read()
        for each in verdicts:
            self.accept(each)
        self.raise_error()
        return self.judge(launch, ended=ended, is_mid_run=is_mid_run)

    def judge(self, launch: Launch, *, ended: bool = False, is_mid_run: bool = False) -> bool:
        """`passes`, as of the last `read`."""
        checks = exonerated(
            [_named(each, launch.label(each.role)) for each in self._checks.take(launch.plan.key, ended=ended)]
        )
        if not checks:
            return True
        findings = list(dict.fromkeys(fault.finding for check in checks for fault in check.faults))
        retries, restarts = self._policy.retries(launch.unit), self.recovery.restarts.counts[launch.unit]
        for check in checks:
            self._emit(Judged(check, launch.label(check.role), retries, not findings, restarts, launch.is_call))
            self.running.saw_cards(check.node_id, check.node, [each.card for each in check.devices])
        decision = self._policy.judge(launch.unit, checks, functools.partial(self.cluster.fits_without, launch.request))
        if decision is None:
            self._has_started = True
            return True
        launch.faults = findings
        self.cluster.avoid(decision.cards, decision.nodes, self._policy.causes)
        if any(check.in_driver for check in checks):
            raise error_for(findings, f"{_NOT_STARTED} Restart Python to try again.")
        if not decision.retry:
            nothing_works = not self._policy.any_worked and self._spare_cards_fail(launch.request, findings)
            note = self.how_to_resume if self._has_started else _NOT_STARTED
            raise error_for(list(dict.fromkeys(findings + self.cluster.causes)), note, no_usable_gpu=nothing_works)
        self.say(_retry_text(findings, decision, is_retried=not is_mid_run))
        launch.pause_s = decision.delay_s
        self.waiting.pause(decision.delay_s)
        return False

    def _spare_cards_fail(self, request: Request, findings: Sequence[Finding]) -> bool:
        """Cards may be left that are too few for the request, and untried. Only `fallback` needs to know of them."""
        is_hardware = all(each.scope not in (Scope.REQUEST, Scope.PLACEMENT) for each in findings)
        one = replace(one_card(request.accelerator_type), limits=request.limits)
        while self.cluster.card_count(one) and self.spec.fallback == "cpu" and is_hardware:
            launch = self.launch(None, 1, one, mode="subprocess", mailbox=None, watch_use=False)
            try:
                launch.group = self.waiting.acquire(launch.request, _SPARE_WAIT_S)
                if launch.group is None or not self.cluster.card_fails(launch.group, launch.plan):
                    break
            finally:
                self.waiting.withdraw()
                self.release(launch)
        return not self.cluster.card_count(one)

    # Workers that have started.

    def reported(self, launch: Launch) -> None:
        launch.work.reported_at = self.clock.time()

    def next_step(self, launch: Launch, *, has_failed: bool = False) -> NextStep | None:
        """For work that has failed or come to its end, as of the last `read`. None while its cards are being tried."""
        if self.recovery.must_wait(launch):
            return None
        if (cause := self.recovery.take_cause(launch)) is None:
            return self._with_more_room(launch) if has_failed else NextStep()
        first = cause.findings[0]
        step = self.recovery.restarts.decide(launch.unit, launch.work, cause, self.how_to_resume)
        if step.error:
            self.say(f"[{first.code}] {first.place}: {step.error.note}")
            return step
        try:
            self.cluster.admit(launch.request, 1)
        except RayGpuError as error:  # the work stays due, so that a restored run takes it up
            others = [each for each in error.findings if replace(each, worker=first.worker) not in cause.findings]
            self.defer(error_for([*cause.findings, *others], self.how_to_resume))
        else:
            self._say_restart(launch, first, "restarting")
        return step

    def _with_more_room(self, launch: Launch) -> NextStep:
        """A trial that is not restarted keeps its own error."""
        if not (self._inbox.sweep and launch in self._inbox.grants):
            return NextStep()
        finding, grant = self._inbox.grants.pop(launch)
        step = self.recovery.restarts.decide(launch.unit, launch.work, Cause([finding]), "")
        if step.error:
            self.say(f"[{finding.code}] {finding.place}: {step.error.note.strip()}")
            self.running.once(finding.code, Warned((finding,)))
            return NextStep()
        self._inbox.sweep.grant(launch, grant)
        self._say_restart(launch, finding, f"it needs {rough_size(grant.needed)} or more. Restarting with more room")
        return step

    def _say_restart(self, launch: Launch, finding: Finding, text: str) -> None:
        count = f"{self.recovery.restarts.counts[launch.unit]} of {self.spec.max_restarts}"
        self.say(f"[{finding.code}] {finding.place}: {text} ({count}), from the latest checkpoint if there is one.")

    def await_cause(self, launch: Launch) -> None:
        while self.recovery.must_wait(launch):
            self.clock.sleep(_POLL_S)
            self.read()

    def await_next_step(self, launch: Launch) -> NextStep:
        self.await_cause(launch)
        return self.next_step(launch) or NextStep()

    # The end.

    def release(self, launch: Launch, *, keep_group: bool = False) -> None:
        """Its workers are over. Their group is removed, which ends them, unless it may be kept for the next trial."""
        self.read()
        self.discard(launch, keep_group=keep_group)

    def discard(self, launch: Launch, *, keep_group: bool = False) -> None:
        """The same, for a launch that has no news to wait for."""
        self._inbox.forget(launch)
        if launch.group is not None:
            self.cluster.placer.give_back(launch.group, rest_s=launch.pause_s if keep_group else 0, reuse=keep_group)

    def hand_error_back(self) -> None:
        """For a session outside the driver, whose last error came too late to be raised."""
        if self.error:
            self._mailbox.post(FROM_SESSION, self.error)

    def close(self, *, keep_groups: bool = False) -> None:
        """`keep_groups` leaves those that are in use for Ray to remove."""
        try:
            if self._inbox.launches:
                self.read()
            while self.recovery.doubts_a_result:
                self.clock.sleep(_POLL_S)
                self.read()
        finally:
            self.cluster.placer.close(keep_lent=keep_groups)


def _named(check: Check, worker: str) -> Check:
    findings = [replace(f.finding, worker=f.finding.worker or worker, phase="check") for f in check.faults]
    return replace(
        check, faults=tuple(replace(f, finding=each) for f, each in zip(check.faults, findings, strict=True))
    )


def _retry_text(findings: Sequence[Finding], decision: Decision, *, is_retried: bool) -> str:
    first, where = findings[0], listed([finding.place for finding in findings], 3)
    avoided = "node" if decision.nodes else "card" if decision.cards else ""
    steps = ["retrying in a fresh process"] * is_retried + [f"avoiding the {avoided} from now on"] * bool(avoided)
    sentences = [f"[{first.code}] {where}: {first.found.rstrip('.')}", ", and ".join(steps).capitalize()]
    return " ".join(f"{each}." for each in sentences if each)
