"""The GPU calls that one process has submitted. Only their caller can see them end, so it tells the driver."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray

from raygpu._core.events import FROM_WORKERS
from raygpu._core.tasks.messages import WITHDRAWN, Call, Outstanding, Permit, Wanted
from raygpu._ray import private
from raygpu._tasks import to_driver
from raygpu._tasks.context import context

_POLL_S, _REPORT_S = 0.2, 1.0
_POLL_SHARE = 0.02  # of the time at most, however many calls are outstanding
_KEEP_S = 0.4  # a permit outlasts its tasks by this long, for a loop that waits for each
_GROW_S = 5.0
_QUERIES = 16


@dataclass(eq=False)
class Batch:
    """The calls that have gone out under one permit."""

    token: str
    call: Call
    permit: Permit
    open: dict[Any, None] = field(default_factory=dict)
    """What shows the end of each: a task's result, an actor's id, or a placement group."""
    users: int = 0
    used_at: float = 0
    is_withdrawn: bool = False

    @property
    def load(self) -> float:
        return (len(self.open) + self.users) / self.permit.at_once


class Submitted:
    def __init__(self) -> None:
        self._batches: dict[str, Batch] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._refused_at: dict[Call, float] = {}
        self._reported: tuple[dict[str, int], float] = {}, 0
        self._thread = threading.Thread(target=self._watch, name="raygpu-submitted", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def batch_for(self, call: Call) -> Iterator[Batch]:
        """Around the submitting of a task or actor. This waits if the job has no GPU that it could be sent to."""
        with self._lock:
            known = [each for each in self._batches.values() if call.kind == "task" and each.call == call]
            known = [each for each in known if not each.is_withdrawn]
            if batch := min(known, key=lambda each: each.load, default=None):
                batch.users += 1
        try:
            if batch is None or (batch.load > 1 and time.monotonic() > self._refused_at.get(call, 0) + _GROW_S):
                batch = self._ask(call, known, batch)
            yield batch
        finally:
            if batch:
                self.release(batch)

    def _ask(self, call: Call, known: list[Batch], fallback: Batch | None) -> Batch:
        pools = tuple(each.permit.group.id.hex() for each in known if each.permit.group)
        wanted = Wanted(uuid.uuid4().hex, call, to_driver.this_process(), pools, _steers_a_run())
        try:
            answer = to_driver.ask(wanted, wanted.token) if to_driver.open_mailbox() else None
        except BaseException:  # the caller has been interrupted
            give_back(wanted.token)
            raise
        if isinstance(answer, Exception):
            raise answer
        if answer is None and fallback:
            self._refused_at[call] = time.monotonic()
            return fallback
        if fallback:
            self.release(fallback)
        return self.add(wanted, answer or Permit())

    def add(self, wanted: Wanted, permit: Permit) -> Batch:
        """Call `release` once the batch has its first call."""
        with self._lock:
            batch = self._batches[wanted.token] = Batch(wanted.token, wanted.call, permit, users=1)
        return batch

    def release(self, batch: Batch) -> None:
        with self._lock:
            batch.users, batch.used_at = batch.users - 1, time.monotonic()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        pause_s = _POLL_S
        while not (self._closed.wait(pause_s) or private.is_exiting_worker()):
            start = time.thread_time()
            with contextlib.suppress(Exception):  # the cluster may be out of reach for a moment
                self._poll()
            pause_s = max(_POLL_S, (time.thread_time() - start) / _POLL_SHARE)

    def _poll(self) -> None:
        batches, dead_actors = list(self._batches.values()), []
        others = [each for each in batches if each.call.kind != "task"][:_QUERIES]
        for batch in (*(each for each in batches if each.call.kind == "task"), *others):
            for each in _ended(batch):
                del batch.open[each]
                batch.used_at = time.monotonic()
                dead_actors += [each] if batch.call.kind == "actor" else []
        counts = {}
        with self._lock:
            for batch in others:  # each gets its turn, however many there are
                self._batches[batch.token] = self._batches.pop(batch.token)
            for batch in batches:
                is_kept = batch.users or (batch.call.kind == "task" and time.monotonic() - batch.used_at < _KEEP_S)
                counts[batch.token] = max(len(batch.open), bool(is_kept))
                if not counts[batch.token]:
                    del self._batches[batch.token]
        self._report(Outstanding(counts, tuple(dead_actors)))

    def _report(self, event: Outstanding) -> None:
        is_due = event.counts != self._reported[0] or time.monotonic() - self._reported[1] > _REPORT_S
        if event.counts and is_due and (mailbox := to_driver.mailbox()):
            self._reported = dict(event.counts), time.monotonic()
            (withdrawn,) = mailbox.exchange(FROM_WORKERS, event, WITHDRAWN) or [{}]
            for batch in list(self._batches.values()):
                batch.is_withdrawn = batch.token in withdrawn
                for each in list(batch.open) if withdrawn.get(batch.token) else ():
                    if isinstance(each, ray.ObjectRef):
                        ray.cancel(each)
                    else:
                        private.kill_actor(each)


def _ended(batch: Batch) -> list[Any]:
    calls = list(batch.open)
    if batch.call.kind == "task":
        return ray.wait(calls, num_returns=len(calls), timeout=0, fetch_local=False)[0] if calls else []
    if batch.call.kind == "actor":
        return list(filter(private.is_dead, calls))
    return [each for each in calls if ray.util.placement_group_table(each)["state"] == "REMOVED"]


def _steers_a_run() -> bool:
    """Train's controller has a session of its own."""
    worker = getattr(sys.modules.get("raygpu._worker.context"), "context", None)
    driver = getattr(sys.modules.get("raygpu._driver.context"), "driver", None)
    return bool((worker and worker.session) or (driver and driver.is_in_a_run(counts_algorithms=True)))


def give_back(token: str) -> None:
    if mailbox := to_driver.mailbox():
        mailbox.post_without_waiting(FROM_WORKERS, Outstanding({token: 0}))


def of_this_process() -> Submitted:
    with context.starting:
        context.submitted = context.submitted or Submitted()
    found: Submitted = context.submitted
    return found
