"""The checked form of a function or actor class: the same to Ray, with the check before the user's code.

It takes two arguments before the user's own: its submission, and its ticket.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import uuid
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import ray

from raygpu._ray import hooks, private
from raygpu._ray.shipping import named_like
from raygpu._tasks import arrival
from raygpu._tasks.spreading import IS_CHECKED
from raygpu._worker.usage import GPU_LIBRARIES

_cache: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_HIDDEN = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in ("_raygpu_call", "_raygpu_ticket")]


def of_task(remote: Any) -> Any:
    if remote not in _cache:
        hooks.require_attributes(remote, private.TASK_FIELDS)
        function = remote._function
        guard = functools.partial(arrival.Task, _uses_torch([function]))

        def task(submission: Any, ticket: object, /, *args: Any, **kwargs: Any) -> Any:
            with guard(submission):
                return function(*args, **kwargs)

        def generator(submission: Any, ticket: object, /, *args: Any, **kwargs: Any) -> Any:
            with guard(submission):
                yield from function(*args, **kwargs)

        wrapper: Any = functools.wraps(function)(generator if inspect.isgeneratorfunction(function) else task)
        wrapper.__signature__ = inspect.Signature([*_HIDDEN, *inspect.signature(function).parameters.values()])
        setattr(wrapper, IS_CHECKED, True)
        _cache[remote] = ray.remote(**{**remote._default_options, "max_calls": remote._max_calls or 0})(wrapper)
        _cache[remote]._uuid = uuid.uuid5(remote._uuid, IS_CHECKED)  # so that Ray exports it once, whoever calls it
    return _cache[remote]


def of_actor(remote: Any) -> Any:
    hooks.require_attributes(remote, private.ACTOR_FIELDS)
    if (key := remote.__ray_metadata__) not in _cache:  # the class itself has the user's __hash__
        base = vars(key.modified_class).get("__ray_actor_class__", key.modified_class)
        methods = [each for owner in base.__mro__[:-1] for each in vars(owner).values()]
        guard = functools.partial(arrival.Constructor, _uses_torch(methods))

        class Checked(base):  # type: ignore[misc,valid-type]
            _raygpu_is_checked = True

            def __init__(self, /, *args: Any, **kwargs: Any) -> None:
                is_submitted = bool(args) and isinstance(
                    args[0], arrival.Submission
                )  # the user's code may call it again
                with guard(args[0]) if is_submitted else contextlib.nullcontext():
                    super().__init__(*args[2 * is_submitted :], **kwargs)

        async def construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
            is_submitted = bool(args) and isinstance(args[0], arrival.Submission)
            with guard(args[0]) if is_submitted else contextlib.nullcontext():
                await base.__init__(self, *args[2 * is_submitted :], **kwargs)

        if inspect.iscoroutinefunction(inspect.unwrap(base.__init__)):
            construct.__name__ = "__init__"
            Checked.__init__ = construct  # type: ignore[method-assign,assignment]
        own = inspect.signature(inspect.unwrap(base.__init__)) if inspect.isfunction(base.__init__) else None
        rest = list(own.parameters.values())[1:] if own else []
        first = inspect.Parameter("_raygpu_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(Checked.__init__)["__signature__"] = inspect.Signature([first, *_HIDDEN, *rest])
        Checked.__module__ = base.__module__
        _cache[key] = ray.remote(**{"num_gpus": 0, **remote._default_options})(named_like(base, Checked))
    return _cache[key]


def _uses_torch(functions: Iterable[Callable[..., Any]]) -> bool:
    """Whether the code plainly computes with torch. Only then is a torch with no CUDA an error."""
    packages = set()
    for function in filter(inspect.isfunction, map(inspect.unwrap, functions)):
        for name in _names(function.__code__):
            value = function.__globals__.get(name)
            owner = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
            home = name if value is None else value.__name__ if inspect.ismodule(value) else owner.__module__
            packages.add(str(home).partition(".")[0])
    return "torch" in packages and packages.isdisjoint(GPU_LIBRARIES)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
