"""The driver's side of guarded tasks and actors: one run for the whole job, served by a thread."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import ray

from raygpu._core.capacity import one_card
from raygpu._core.events import Said, Warned
from raygpu._core.tasks.dispatcher import Dispatcher
from raygpu._driver.context import driver, flag_for
from raygpu._driver.rays_lines import RaysLines
from raygpu._driver.run import Run
from raygpu._driver.settings import ALLOW_LISTS, TASK_FIELDS, Settings, say_unused
from raygpu._log import say
from raygpu._ray import store
from raygpu._ray.shipping import store_package
from raygpu._ray.task_mailbox import TaskMailbox
from raygpu._tasks import install, own_actors, to_driver
from raygpu._tasks.context import GuardedJob, context
from raygpu.errors import Finding, RayGpuError
from raygpu.spec import GpuSpec

_NEWS_S, _BUSY_S = 0.2, 0.05
_LAST_NEWS_S = 0.3
_DETACHED_S = 30.0
_RECENT_S = 20.0
_JOIN_S = 60.0


class TaskRun:
    """It starts no process, and writes no file, until some call asks for a GPU."""

    def __init__(self, spec: GpuSpec, job: GuardedJob) -> None:
        self.run = Run(Settings(spec, forced={}), is_of_tasks=True)
        self.run.reporter.keeps_raised_warnings = True
        self._refusal: tuple[RayGpuError | None, float] = None, 0
        self._mailbox: TaskMailbox | None = None
        self._opening, self._woken = threading.Lock(), threading.Event()
        self._heard: set[str] = set()
        self._stored: dict[str, bytes] = {}
        self._is_closing = False
        self._pid = os.getpid()
        self._clear_at = -math.inf
        """When it was last seen that nothing detached is being held back."""
        context.open_mailbox, context.told, context.actors = self._open_mailbox, set(), {}
        context.tickets, context.steers = {}, (False, 0)
        install.install(replace(job, fetch=store_package()))
        _close_before_shutdown()
        atexit.register(self.close)
        self._thread = threading.Thread(target=self._serve, name="raygpu-tasks", daemon=True)
        self._thread.start()

    @property
    def recent_refusal(self) -> RayGpuError | None:
        """What a cancelled task or a dead actor is probably due to."""
        error, until = self._refusal
        return error if time.monotonic() < until else None

    def _open_mailbox(self) -> TaskMailbox:
        with self._opening:
            if self._mailbox is None:
                self._mailbox, driver.has_run = TaskMailbox.create(to_driver.name("mailbox")), True
                self._woken.set()
            return self._mailbox

    def _hear(self) -> None:
        for topic in sorted(set(store.keys(to_driver.name("messages"))) - self._heard):
            self._heard.add(topic)
            content = store.get(to_driver.name("messages") + topic)
            if topic == to_driver.WANTS_MAILBOX:
                self._open_mailbox()
            elif isinstance(content, dict):
                self.run.reporter.emit(Warned((replace(Finding(**content), stack=()),)))
            elif isinstance(content, str) and not (topic == install.A_TRAIN_RUN and driver.named_a_trainer):
                self.run.reporter.emit(Said(content))

    def _serve(self) -> None:
        while self._mailbox is None and not self._is_closing:
            with contextlib.suppress(Exception):  # the cluster may be out of reach for a moment
                self._hear()
            self._woken.wait(_NEWS_S * (self._mailbox is None))
        if self._mailbox:
            with self._never_in_the_way(self._mailbox):
                self._dispatch(self._mailbox)

    @contextlib.contextmanager
    def _never_in_the_way(self, mailbox: TaskMailbox) -> Iterator[None]:
        """With no session to answer them, calls go ahead, and each still checks its card."""
        try:
            yield
        except RayGpuError as error:
            self._refusal = error, math.inf
            self.run.reporter.emit(Warned(error.findings, "Every task and actor that asks for a GPU is refused."))
            mailbox.answer_all(error)
        except Exception as error:
            with contextlib.suppress(Exception):
                mailbox.answer_all()
                say(f"tasks and actors are only checked from now on, and not steered or recorded, after {error!r}.")

    def _dispatch(self, mailbox: TaskMailbox) -> None:
        session = self.run.connect(mailbox)
        self.run.in_ray.callback(self.run.cluster.decoys.close)
        self._keep_report()
        dispatcher, tended_at = session.begin_calls(mailbox), 0.0
        self.run.on_close.enter_context(RaysLines(dispatcher).mending())
        with contextlib.closing(dispatcher):
            while not self._is_closing:
                mailbox.wait_s = _BUSY_S if dispatcher.is_about_to_steer else _NEWS_S
                session.read()
                dispatcher.poll()
                self._clear_at = -math.inf if dispatcher.holds_back_detached else time.monotonic()
                if dispatcher.refusal is not self._refusal[0]:
                    self._refusal = dispatcher.refusal, time.monotonic() + _RECENT_S
                if time.monotonic() - tended_at > _NEWS_S:
                    tended_at = time.monotonic()
                    with contextlib.suppress(Exception):
                        self._tend(dispatcher)
            mailbox.wait_s = 0
            session.read()

    def _tend(self, dispatcher: Dispatcher) -> None:
        """What goes through Ray's store."""
        self._hear()
        own_actors.poll()
        cluster = self.run.cluster
        facts = {
            "steers": b"true" * bool(dispatcher.has_steered or cluster.causes),
            "limits": pickle.dumps(cluster.limits),
        }
        for name, fact in facts.items() - self._stored.items():
            store.put_bytes(to_driver.name(name), fact)
        self._stored = facts

    def _keep_report(self) -> None:
        import pyarrow.fs

        name = f"tasks-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{os.getpid()}"
        folder = os.path.join(os.path.expanduser("~/ray_results"), name)
        self.run.reporter.keep_in(pyarrow.fs.LocalFileSystem(), folder)
        cards = "idle cards" if self.run.cluster.is_idle else self.run.cluster.description(one_card())
        self.run.reporter.emit(Said(f"GPU tasks and actors run on {cards}.", is_plan=True))
        say(f"their report is in {folder}")
        others = [name for name in driver.flags.values if name not in (*TASK_FIELDS, *ALLOW_LISTS)]
        say_unused(list(map(flag_for, others)), "plain tasks and actors, which Ray's own options govern")

    def _await_detached(self) -> None:
        """Detached work outlives the job, but only once Ray has it."""
        start = time.monotonic()
        while to_driver.DETACHED in {*self._heard, *context.told} and self._thread.is_alive():
            if self._clear_at > start + _LAST_NEWS_S or time.monotonic() > start + _DETACHED_S:
                return
            time.sleep(_BUSY_S)

    def end_script(self) -> None:
        """Exit handlers cannot start the threads that steer, and if_unused="error" has no call to be raised in."""
        if self._mailbox and not self._is_closing:
            self._await_detached()
            time.sleep(_NEWS_S * (self.run.spec.if_unused == "error"))
            if session := getattr(self.run, "session", None):
                session.raise_error()

    def close(self, error: BaseException | None = None) -> None:
        if self._is_closing or os.getpid() != self._pid:
            return
        self._await_detached()
        self._is_closing = True
        atexit.unregister(self.close)
        self._woken.set()
        if self._mailbox and ray.is_initialized():
            self._mailbox.wake()
        self._thread.join(_JOIN_S)
        context.job = context.open_mailbox = None
        if ray.is_initialized():
            self._hear()
            if to_driver.STARTED_CUDA in self._heard and "not-assigned" not in self._heard:
                time.sleep(_LAST_NEWS_S)
                self._hear()
            store.put(to_driver.name("closed"), True)
        self.run.close(error)
        if warning := self.run.reporter.raised_warning:
            raise warning


@functools.cache
def _close_before_shutdown() -> None:
    """The thread must be over by then, as any call of Ray's would start a new cluster."""
    rays: Callable[..., None] = ray.shutdown

    @functools.wraps(rays)
    def shutdown(*args: Any, **kwargs: Any) -> None:
        try:
            if driver.tasks:
                driver.tasks.close()
        finally:
            rays(*args, **kwargs)

    install.replace_everywhere(rays, shutdown)
