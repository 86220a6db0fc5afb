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
from raygpu._core.checks import computes_wrongly
from raygpu._core.events import FROM_SESSION, Check, Emit, Judged, Mailbox, Said, Warned
from raygpu._core.inbox import Inbox
from raygpu._core.plan import MEASURED_SHARE, STALL_WARNING_S, CheckSettings, Launch, Library, Plan
from raygpu._core.policy import CardKey, Decision, Policy, exonerated
from raygpu._core.ports import Clock, Cluster
from raygpu._core.readmission import RETEST_PAUSE_S, Readmission
from raygpu._core.restarts import NextStep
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
        self._readmission = Readmission(spec, cluster, self._policy, emit, self.clock)
        self.admit = self._readmission.admit
        self.waiting = Waiting(spec.wait_timeout_s, cluster, self._readmission, emit, self.clock)
        self._inbox = inbox = Inbox(spec, cluster, mailbox, self._readmission, emit, self.clock, self.defer)
        self._checks, self.running, self.recovery = inbox.checks, inbox.running, inbox.recovery
        self.read, self.accept, self.post = inbox.read, inbox.accept, inbox.post
        self.on_cpu = False
        """Whether the run has fallen back."""
        self.error: RayGpuError | None = None
        """What is about to end the run, and was found where it could not be raised."""
        self.how_to_resume = _NOT_STARTED
        """An error's last line, once a worker has started."""
        self.how_to_shrink = ""
        """What to add to an error when failures have left some GPUs, but too few."""
        self.library: Library = "torch"
        """What the workers are checked with, unless the spec says."""
        self._has_started = False
        self._filled: tuple[Request, int] | None = None
        """For num_workers="all": one worker's request, and how many of them were counted."""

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
        self._filled = one, max(self.cluster.room_for(one), 1)
        return self._filled[1]

    def _await_a_card(self, request: Request) -> None:
        """Shares and counts are worked out from the cards, so a cluster that has none has to grow first."""
        if self.cluster.must_grow_for(request):
            self.cluster.placer.give_back(self.waiting.acquire(request))

    def announce(self, who: str, gpus: float, request: Request | None, remark: str = "") -> None:
        """Log the plan, in one line."""
        where = "on the CPU" if self._chose_cpu else "with no GPU reserved, as the script asks"
        if gpus == MEASURED_SHARE and request and self.spec.gpus_per_worker == "auto" and not self.spec.gpu_memory:
            where = f"packed by what they are measured to need, on {self.cluster.description(request)}"
        elif gpus and request:
            where = f"with {gpus:g} GPU{'s' * (gpus > 1)} each, on {self.cluster.description(request)}"
        self._emit(Said(f"{who} {where}{remark}.", is_plan=True))

    @property
    def _chose_cpu(self) -> bool:
        return self.on_cpu or self.spec.gpus_per_worker == 0

    def say(self, text: str) -> None:
        self._emit(Said(text))

    def warn(self, error: RayGpuError) -> None:
        """For an error after which the run goes on."""
        self._emit(Warned(error.findings, error.note))

    # Errors, and those that call for a new plan.

    def with_replanning(self, run: Callable[[], _T]) -> _T:
        """Call `run`, and again each time that its error calls for a new plan."""
        while True:
            with self.deferring():
                return run()
            self.raise_or_replan()
            for launch in list(self._inbox.launches.values()):
                self.release(launch)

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

    def raise_or_replan(self) -> bool:
        """Raise the error that was kept, unless it calls for fewer workers or the CPU.

        Returns whether it does. Every unit then has to be planned again.
        """
        if self.error and self._has_fewer_to_fill(self.error):
            findings, self.error = self.error.findings, None
            self._emit(Warned(findings, 'num_workers="all" now counts only the GPUs that are left.'))
            return True
        if self.error and self.error.no_usable_gpu and self.spec.fallback == "cpu" and not self.on_cpu:
            self.on_cpu, findings, self.error = True, self.error.findings, None
            self._emit(Warned(findings, 'The run goes on with the CPU, as fallback="cpu" allows.'))
            return True
        self.raise_error()
        return False

    def _has_fewer_to_fill(self, error: RayGpuError) -> bool:
        """The error may come from Train's controller, whose session has its own copy of the cluster."""
        if not (self._filled and error._failed_at_start):
            return False
        one, counted = self._filled
        self.cluster.avoid(error._failed_at_start.cards, error._failed_at_start.nodes, error.findings)
        return 0 < self.cluster.room_for(one) < counted

    def _note(self, note: str, request: Request) -> str:
        """An error's last line, with the advice for a run that has too few GPUs left."""
        is_short = self.how_to_shrink and self.cluster.card_count(request)
        return f"{note} {self.how_to_shrink}" if is_short and not self.cluster.fits_without(request, (), ()) else note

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
            is_on_cpu=self._chose_cpu,
            are_runners_on_cpu=spec.gpus_per_env_runner == 0,
            idle_only=self.cluster.is_idle and self.cluster.limits == self.cluster.named_limits,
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
    def has_inner_trainers(self) -> bool:
        """Whether a trial has run a Train trainer."""
        return self._inbox.has_inner_trainers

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
        if findings:
            self._readmission.end_rests_if_needed(launch.request, _blamed(checks, lambda finding: True))
        decision = self._policy.judge(launch.unit, checks, functools.partial(self.cluster.fits_without, launch.request))
        if decision is None:
            self._has_started = True
            self._readmission.started(launch.request)
            return True
        launch.faults = findings
        self.cluster.avoid(decision.cards, decision.nodes, decision.causes)
        self._readmission.condemn(decision.cards, computed_wrongly=computes_wrongly(findings))
        if any(check.in_driver for check in checks):
            raise error_for(findings, f"{_NOT_STARTED} Restart Python to try again.")
        self._plan_retry(launch, checks, decision, is_mid_run=is_mid_run)
        self.waiting.pause(launch.pause_s)
        return False

    def _plan_retry(self, launch: Launch, checks: Sequence[Check], decision: Decision, *, is_mid_run: bool) -> None:
        """Set the pause before the next attempt, or raise the error that ends the run."""
        readmission, request = self._readmission, launch.request
        was_in_outage, may_retest = readmission.is_in_outage(request), self.spec.max_retries and not launch.is_call
        is_short = not decision.retry or decision.is_last_resort
        is_retested = may_retest and is_short and readmission.retests_for(request, launch.faults)
        if is_retested or not decision.retry:
            self._policy.refund(launch.unit)  # for the retests, or for a new plan
        if not (is_retested or decision.retry) or readmission.is_overdue(request):
            raise self._final_error(launch)
        if is_retested or was_in_outage:
            launch.pause_s = RETEST_PAUSE_S
            if not was_in_outage:  # a line for each retest would be noise
                self.say(_retry_text(launch.faults, Decision(retry=True), is_retried=False, is_moved=False))
            return
        hung = _blamed(checks, lambda finding: finding.code == "check-timeout")
        is_moved = not launch.is_call and readmission.rest(hung, request)
        self.say(_retry_text(launch.faults, decision, is_retried=not is_mid_run, is_moved=is_moved))
        launch.pause_s = 0 if is_moved else decision.delay_s

    def _final_error(self, launch: Launch) -> RayGpuError:
        nothing_works = not self._policy.any_worked and self._spare_cards_fail(launch.request, launch.faults)
        note = self._note(self.how_to_resume if self._has_started else _NOT_STARTED, launch.request)
        findings = list(dict.fromkeys([*launch.faults, *self.cluster.causes]))
        error = error_for(findings, note, no_usable_gpu=nothing_works)
        if not self._has_started and all(each.scope not in (Scope.REQUEST, Scope.PLACEMENT) for each in findings):
            error._failed_at_start = self.cluster.avoided
        return error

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
            return replace(step, error=error_for(step.error.findings, self._note(step.error.note, launch.request)))
        try:
            self.admit(launch.request)
        except RayGpuError as error:  # the work stays due, so that a restored run takes it up
            others = [each for each in error.findings if replace(each, worker=first.worker) not in cause.findings]
            self.defer(error_for([*cause.findings, *others], self._note(self.how_to_resume, launch.request)))
        else:
            if cause.warning:
                self._emit(cause.warning)
            self._say_restart(launch, first, "restarting")
        return step

    def _with_more_room(self, launch: Launch) -> NextStep:
        """A trial that is not restarted keeps its own error."""
        if not (self._inbox.sweep and launch in self._inbox.grants):
            return NextStep()
        cause, grant = self._inbox.grants.pop(launch)
        finding, step = cause.findings[0], self.recovery.restarts.decide(launch.unit, launch.work, cause, "")
        if step.error:
            self.say(f"[{finding.code}] {finding.place}: {step.error.note.strip()}")
            self.running.once(finding.code, Warned((finding,)))
            return NextStep()
        self._inbox.sweep.grant(launch, grant)
        self._say_restart(launch, finding, f"it needs {rough_size(grant.needed)} or more. Restarting with more room")
        return step

    def _say_restart(self, launch: Launch, finding: Finding, text: str) -> None:
        count = f"{self.recovery.restarts.counts[launch.unit]} of {self.recovery.restarts.limit}"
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
            for launch in self._inbox.launches.values():
                self.recovery.drop_cause(launch)
        finally:
            self.cluster.placer.close(keep_lent=keep_groups)


def _named(check: Check, worker: str) -> Check:
    findings = [replace(f.finding, worker=f.finding.worker or worker, phase="check") for f in check.faults]
    return replace(
        check, faults=tuple(replace(f, finding=each) for f, each in zip(check.faults, findings, strict=True))
    )


def _blamed(checks: Sequence[Check], counts: Callable[[Finding], bool]) -> set[CardKey]:
    faults = ((check.node_id, fault) for check in checks for fault in check.faults if counts(fault.finding))
    return {(node_id, ray_id) for node_id, fault in faults for ray_id in fault.ray_ids}


def _retry_text(findings: Sequence[Finding], decision: Decision, *, is_retried: bool, is_moved: bool) -> str:
    first, where = findings[0], listed([finding.place for finding in findings], 3)
    avoided = "node" if decision.nodes else "card" if decision.cards else ""
    retry = "retrying on another card" if is_moved else "retrying in a fresh process"
    steps = [retry] * is_retried + [f"avoiding the {avoided} from now on"] * bool(avoided)
    sentences = [f"[{first.code}] {where}: {first.found.rstrip('.')}", ", and ".join(steps).capitalize()]
    return " ".join(f"{each}." for each in sentences if each)
