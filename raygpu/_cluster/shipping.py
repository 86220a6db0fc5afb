"""Carrying raygpu's code to workers that do not have it installed, or have another version."""

from __future__ import annotations

import functools
import io
import operator
import zipfile
import zipimport
from pathlib import Path
from typing import Any, TypeVar, cast

import pynvml
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raygpu
from raygpu._check.mailbox import on_node

T = TypeVar("T")

# Runs in the receiving process, before anything of raygpu's is unpickled there. The archive lives in memory, at a
# path that child processes can open too, so it leaves no file behind.
_UNPACK = """
import importlib.util, os, sys
if "raygpu" not in sys.modules:
    found = importlib.util.find_spec("raygpu")
    same = found and found.origin and found.loader.get_data(found.origin) == mark
    if not (same and importlib.util.find_spec("pynvml")):
        file = os.memfd_create("raygpu")
        os.write(file, archive)
        sys.path.insert(0, f"/proc/{os.getpid()}/fd/{file}")
"""


@functools.cache
def _contents() -> dict[str, bytes]:
    """The package and its NVML binding as a zip, and the file that holds its version."""
    loader: Any = raygpu.__spec__.loader
    mark = loader.get_data(raygpu.__file__)
    if isinstance(loader, zipimport.zipimporter):
        return {"archive": Path(loader.archive).read_bytes(), "mark": mark}
    package, buffer = Path(raygpu.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path in sorted(package.rglob("*.py")):
            archive.writestr(path.relative_to(package.parent).as_posix(), path.read_bytes())
        archive.writestr("pynvml.py", Path(pynvml.__file__).read_bytes())
    return {"archive": buffer.getvalue(), "mark": mark}


class _Unpack:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_UNPACK, dict(_contents()))


class _Parcel:
    def __init__(self, content: Any) -> None:
        self._content = content
        self.__name__ = getattr(content, "__name__", type(content).__name__)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Unpack(), self._content), 1)  # pickle rebuilds the pair from left to right

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._content(*args, **kwargs)


def shipped(content: T) -> T:
    """Something that unpickles as `content`, wherever it is sent."""
    return cast(T, _Parcel(content))


def named_like(base: type, subclass: type[T]) -> type[T]:
    """Ray shows an actor's class name in its logs, and Tune and RLlib make folder names from it."""
    subclass.__name__ = base.__name__
    subclass.__qualname__ = base.__qualname__
    subclass.__doc__ = base.__doc__
    return subclass


@functools.cache
def _caller(*, fresh: bool = False) -> Any:
    def raygpu_call(function: Any, *args: Any) -> Any:
        return function(*args)

    return ray.remote(max_calls=int(fresh))(raygpu_call)


def call_in(group: Any, function: Any, *args: Any) -> Any:
    """Start one of raygpu's functions in a new process that holds a group's GPU. Returns the future."""
    place = PlacementGroupSchedulingStrategy(group, 0)
    return (
        _caller(fresh=True).options(num_cpus=0, num_gpus=1, scheduling_strategy=place).remote(shipped(function), *args)
    )


def call_on(node_id: str, function: Any, *args: Any) -> Any:
    """Start one of raygpu's functions on a node, holding no resource. Returns the future."""
    return _caller().options(**on_node(node_id)).remote(shipped(function), *args)
