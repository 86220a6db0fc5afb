"""The user's own placement groups, where the job has to stay off some cards."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, validate_placement_group

from raygpu._core.capacity import Request
from raygpu._core.events import FROM_WORKERS
from raygpu._core.tasks.calls import Call, Gone, Queued
from raygpu._log import say
from raygpu._ray.shipping import call_on
from raygpu._ray.task_mailbox import TaskMailbox, opened
from raygpu._tasks import to_driver
from raygpu.errors import RayGpuError

_NOTICE_S = 10.0


def make(rays: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not to_driver.may_need_steering() or (mailbox := to_driver.mailbox()) is None:
        return rays(*args, **kwargs)
    given = {name: value for name, value in inspect.signature(rays).bind(*args, **kwargs).arguments.items() if value}
    if given.get("topology_strategy"):
        to_driver.unguarded("a placement group", "raygpu cannot steer one that has a topology_strategy")
        return rays(*args, **kwargs)
    validate_placement_group(**{name: value for name, value in given.items() if name != "name"})
    bundles = [dict(each) for each in given.pop("bundles")]
    request = Request(bundles, given.pop("strategy", "PACK"), given.pop("bundle_label_selector", ()), given)
    name = given.get("name") or f"of {len(bundles)} bundle{'s' * (len(bundles) > 1)}"
    return SteeredGroup(
        mailbox, Call(uuid.uuid4().hex, "group", name, request, is_detached=given.get("lifetime") == "detached")
    )


def _group_in(answer: bytes | None) -> PlacementGroup:
    if isinstance(group := opened(answer), PlacementGroup):
        return group
    raise group or ValueError("The placement group has been removed.")


class SteeredGroup(PlacementGroup):
    """Ray fixes a group's cards as it makes the group. So this stands in, and whatever needs its id waits for that."""

    def __init__(self, mailbox: TaskMailbox, call: Call) -> None:
        self._mailbox, self._key = mailbox, call.key
        if call.is_detached:
            to_driver.tell(to_driver.DETACHED)
        self._answer = mailbox.actor.ask.remote(call.key, pickle.dumps(Queued(call)))
        self._placed: PlacementGroup | None = None
        self.bundle_cache = [{name: float(amount) for name, amount in each.items()} for each in call.request.bundles]

    @property
    def id(self) -> Any:  # type: ignore[override]
        if self._placed is None and not ray.wait([self._answer], timeout=_NOTICE_S)[0]:
            say(
                "this process waits for a placement group to get allowed cards, before it can use the group. If it "
                "is itself to free those cards, use each group only once its ready() has resolved."
            )
        self._placed = self._placed or _group_in(ray.get(self._answer))
        return self._placed.id

    def ready(self) -> Any:
        if self._placed:
            return self._placed.ready()
        return call_on(ray.get_runtime_context().get_node_id(), _group_in, self._answer)

    def wait(self, timeout_seconds: float = 30) -> bool:
        return bool(ray.wait([self._answer], timeout=timeout_seconds)[0]) and super().wait(timeout_seconds)

    def withdraw(self) -> bool:
        """Returns whether Ray has a group to remove."""
        if self._placed is None:
            self._mailbox.post(FROM_WORKERS, Gone(self._key))
            with contextlib.suppress(ValueError, RayGpuError):
                return bool(self.id)
        return self._placed is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return PlacementGroup, (self.id, self.bundle_cache)
