"""The crew of an algorithm that Tune did not start, which places, judges and retries its roles itself."""

from __future__ import annotations

import contextlib
import copy
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import ray

from raygpu._check import assignment, device, numbering, worker
from raygpu._check.examine import Examination
from raygpu._check.order import Order, Outcome, Seat
from raygpu._cluster.fit import Request
from raygpu._cluster.run import Run
from raygpu._cluster.settings import conflict, flags, with_accelerator
from raygpu._cluster.supervisor import Supervisor
from raygpu.errors import RayGpuError, error_for
from raygpu.rllib._config import Plan
from raygpu.rllib._crew import Crew, Post
from raygpu.rllib._local import Seated, seat_learner

_GRACE_S = 3.0  # for the other learners to finish their checks, when one has died
_POLL_S = 0.5


class OwnCrew(Crew):
    def __init__(self, run: Run, whole: Request | None, accelerator_type: str | None) -> None:
        """`whole` is what all the roles need at once."""
        self.seats = ()
        self._run, self._whole, self._accelerator_type = run, whole, accelerator_type
        self._seated: Seated | None = None
        self._supervisor = Supervisor(run.terms, run.journal)
        self._started: dict[str, Post] = {}
        run.cleanup.callback(self._supervisor.close)
        run.cleanup.callback(self.catch_up)

    def seat_local_learner(self, plan: Plan) -> None:
        if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
            self.seats = self._own_seats(plan.gpus)
        else:
            self._seated = seat_learner(self._run, plan)
            self.seats = self._seated.seats

    def _own_seats(self, gpus: float) -> tuple[Seat, ...]:
        """In a task or trial, a local learner takes the cards that Ray gave that process."""
        order = replace(self._supervisor.order(gpus), role="local learner", mailbox=None, watch_use=False)
        checked = worker.for_this_work()
        if checked and checked.seats:  # but for the trial's spec, and not for this one
            machine = numbering.this_node()
            seats, faults = assignment.take_seats(machine, order)
            if not faults:  # whatever the mode, as a local learner is about to start CUDA here
                faults = Examination(machine, seats, order.needs).in_process(contextlib.nullcontext, sees_others=False)
        else:
            faults = worker.check(order)
        if faults:
            raise error_for([replace(each.finding, worker=order.role) for each in faults])
        assert worker.current
        return worker.current.seats

    def post(self, role: str, bundle: Mapping[str, float], count: int = 1) -> Post:
        request = Request(
            [with_accelerator(bundle, self._accelerator_type) if self._accelerator_type else bundle] * count
        )
        outer = ray.util.get_current_placement_group()
        has_room = outer is not None and any(each.get("GPU") for each in outer.bundle_specs[1:])
        # Under `raygpu run` the script did not ask for both GPUs, and its trials may hold every card.
        trial = worker.current
        if not has_room and trial and (trial.order.by_default or (flags.installed and outer and trial.seats)):
            raise conflict(
                f"the {role} needs a GPU of its own, inside a trial that raygpu gave one already.",
                "give the algorithm itself to gpu_tuner, or give the tuner resources={'gpus_per_worker': 0}.",
            )
        group = None if has_room else self._supervisor.obtain(request)  # a trial may have reserved them already
        return Post(replace(self._supervisor.order(bundle["GPU"]), role=role), group, request)

    def on_cpu(self, role: str) -> Order:
        return replace(self._supervisor.order(0), role=role)

    def hear(self, verdicts: Sequence[Outcome]) -> None:
        self._supervisor.hear(verdicts)

    def answer_get_device(self, gpus: float) -> None:
        """From now until the algorithm stops. `gpus` is what each learner has."""
        self._device = worker.Checked(self._supervisor.order(gpus), self.seats)
        device.open_algorithms.append(self._device)
        self._run.on_close.callback(device.open_algorithms.remove, self._device)

    def troubled(self, post: Post) -> bool:
        return post.order.key in self._supervisor.troubled()

    @contextlib.contextmanager
    def watching(self, post: Post) -> Iterator[None]:
        over = threading.Event()

        def watch() -> None:
            while not over.wait(_POLL_S):
                self._supervisor.read_mail()
                if post.group and self._supervisor.is_stuck(post.order.key):
                    self._supervisor.placer.give_back(post.group)  # which ends the processes in it

        (thread := threading.Thread(target=watch, name="raygpu-watcher", daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def must_retry(self, post: Post, *, passed: bool | None) -> bool:
        if passed is None:
            time.sleep(_GRACE_S)
        self._started.pop(post.order.key, None)
        outcomes = self._supervisor.outcomes(post.order.key, ended=passed is None)
        rest_s = self._supervisor.judge(post.order.role, outcomes, self._whole or post.request)
        if rest_s is None:
            self._started[post.order.key] = post
            return False
        self._supervisor.evidence.ended(post.order.key)
        if post.group:
            self._supervisor.placer.give_back(post.group)  # which ends the processes in it
        time.sleep(rest_s)
        return True

    def catch_up(self) -> None:
        self._supervisor.pump()
        for key, post in self._started.items():
            if self._supervisor.has_news(key) and not self.troubled(post):  # a restart that went well
                self._supervisor.judge(post.order.role, self._supervisor.outcomes(key), post.request)

    def trained(self) -> None:
        self._supervisor.read_mail()
        if self._seated:
            self._seated.trained()

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            with device.calling(self._device):
                yield
        except BaseException as error:
            # A copy, since the traceback would keep a dropped algorithm alive, and with it its cards.
            is_plain = isinstance(error, RayGpuError | KeyboardInterrupt | SystemExit)
            self._run.last_error = copy.copy(error) if is_plain else RuntimeError()
            raise
        self._run.last_error = None

    def close(self) -> None:
        self._run.close()
