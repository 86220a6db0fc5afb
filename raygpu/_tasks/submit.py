"""`.remote()` for a task or actor that asks for a GPU: its checked form goes, with a ticket and spare retries."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from raygpu._core.capacity import Request, with_accelerator
from raygpu._core.tasks.calls import MOST_MOVES, Call, Queued
from raygpu._devices.mask import MASK
from raygpu._ray.mailbox import NODE_ID
from raygpu._ray.quiet import without_restart_alarm
from raygpu._tasks import arrival, checked, own_actors, to_driver
from raygpu._tasks.context import context
from raygpu._tasks.install import STANDS_FOR_NO_RETRIES

Submit = Callable[..., Any]
_WINDOW = 256
_RAYS_RETRIES = 3


def task(submit: Submit, remote: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]) -> Any:
    name = remote._function.__name__
    if remote._function.__module__.startswith("ray.data."):  # there the function is Ray's, and the name the stage's
        name = options.get("name") or name
    if _is_unguardable(f"task {name}", remote._is_cross_language, options):
        return submit(remote, args=args, kwargs=kwargs, **options)
    retries = options.get("max_retries")
    retries = int(os.environ.get("RAY_TASK_MAX_RETRIES", _RAYS_RETRIES)) if retries is None else retries
    changes: dict[str, Any] = {"max_retries": _with_moves(retries)}
    if errors := options.get("retry_exceptions"):
        changes["retry_exceptions"] = [arrival.Retryable]
    submission = arrival.Submission(
        _call("task", name, retries, options), Exception if errors is True else tuple(errors or ())
    )
    return _send(functools.partial(submit, checked.of_task(remote), **options | changes), submission, args, kwargs)


def actor(submit: Submit, remote: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]) -> Any:
    name = remote.__ray_metadata__.class_name
    if _is_unguardable(f"actor {name}", remote.__ray_metadata__.is_cross_language, options):
        return submit(remote, args=args, kwargs=kwargs, **options)
    if options.get("get_if_exists"):
        with contextlib.suppress(ray.exceptions.ActorAlreadyExistsError):
            return actor(submit, remote, args, kwargs, options | {"get_if_exists": False})
        return ray.get_actor(options["name"], options.get("namespace"))
    restarts = options.get("max_restarts") or 0
    changes = {
        "max_restarts": _with_moves(restarts),
        "max_task_retries": options.get("max_task_retries") or STANDS_FOR_NO_RETRIES,
    }
    send = functools.partial(submit, checked.of_actor(remote), **options | changes)
    with without_restart_alarm(), _without_rays_advice(restarts):
        handle = _send(send, arrival.Submission(call := _call("actor", name, restarts, options)), args, kwargs)
    own_actors.add(call, handle._actor_id.hex())
    return handle


def _is_unguardable(label: str, is_cross_language: bool, options: Mapping[str, Any]) -> bool:
    reasons = {
        "it is not written in Python": is_cross_language,
        f"its runtime_env sets {MASK}": MASK in ((options.get("runtime_env") or {}).get("env_vars") or {}),
        "the job has a code_search_path": ray.get_runtime_context().worker.load_code_from_local,
    }
    if reason := next((text for text, holds in reasons.items() if holds), None):
        to_driver.unguarded(label, reason)
    return reason is not None


def _with_moves(count: int) -> int:
    return count if count < 0 else min(count + MOST_MOVES, 2**31 - 1)


def _call(kind: Literal["task", "actor"], name: str, retries: int, options: Mapping[str, Any]) -> Call:
    cpus = 1 if options.get("num_cpus") is None else options["num_cpus"]
    amounts = {
        "GPU": options["num_gpus"],
        "CPU": cpus,
        **(options.get("resources") or {}),
    }
    bundle = {name: amount for name, amount in amounts.items() if amount}
    strategy, selector = options.get("scheduling_strategy"), dict(options.get("label_selector") or {})
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
        selector[NODE_ID] = strategy.node_id
    if options.get("accelerator_type"):
        bundle = with_accelerator(bundle, options["accelerator_type"])
    request = Request([bundle], selectors=[selector] if selector and not options.get("fallback_strategy") else ())
    return Call(
        uuid.uuid4().hex, kind, name, request, retries, _is_in_group(options), options.get("lifetime") == "detached"
    )


def _is_in_group(options: Mapping[str, Any]) -> bool:
    strategy, group = options.get("scheduling_strategy"), options.get("placement_group", "default")
    if isinstance(strategy, PlacementGroupSchedulingStrategy):
        group = strategy.placement_group
    elif strategy is not None:
        return False
    elif isinstance(group, str):
        here, captures = ray.get_runtime_context(), options.get("placement_group_capture_child_tasks")
        captures = here.should_capture_child_tasks_in_placement_group if captures is None else captures
        return bool(captures and here.get_placement_group_id())
    return isinstance(group, PlacementGroup) and not group.is_empty


def _send(send: Submit, submission: arrival.Submission, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call, mailbox = submission.call, to_driver.mailbox()
    if mailbox is None:
        return send(args=(submission, None, *args), kwargs=kwargs)
    if call.is_detached:
        to_driver.tell(to_driver.DETACHED)
    ticket, earlier = None, _earlier_ticket(call)
    if not call.is_in_group and to_driver.may_need_steering():
        ticket = mailbox.actor.ask.remote(call.key, None, *earlier)
    try:
        result = send(args=(submission, ticket, *args), kwargs=kwargs)
    except BaseException:
        if ticket:
            mailbox.answer(call.key)
        raise
    if ticket:
        context.tickets.setdefault(call.request, deque(maxlen=_WINDOW)).append(ticket)
    arguments = [each for each in (*args, *kwargs.values()) if isinstance(each, ray.ObjectRef)]
    queued = None if call.is_in_group else pickle.dumps(Queued(call, has_ticket=bool(ticket)))
    mailbox.actor.follow.remote(call.key, queued, arguments, _end_of(result), bool(ticket), *earlier)
    return result


def _earlier_ticket(call: Call) -> list[Any]:
    """The mailbox hears only of the first calls that wait. Ray keeps each later one until one is answered."""
    tickets = context.tickets.get(call.request, deque())
    return list(ray.wait([tickets[0]], timeout=0)[1]) if len(tickets) == _WINDOW and not call.is_in_group else []


def _end_of(result: Any) -> list[Any]:
    """What shows that a call is over: an object, or an actor's id."""
    if isinstance(result, ray.actor.ActorHandle):
        return [result._actor_id.hex()]
    if isinstance(result, ray.ObjectRefGenerator):
        return [result.completed()]
    return result[:1] if isinstance(result, list) else [result] * (result is not None)


@contextlib.contextmanager
def _without_rays_advice(restarts: int) -> Iterator[None]:
    def is_due(record: logging.LogRecord) -> bool:
        return bool(restarts) or "restartable detached actor" not in str(record.msg)

    (logger := logging.getLogger("ray.actor")).addFilter(is_due)
    try:
        yield
    finally:
        logger.removeFilter(is_due)
