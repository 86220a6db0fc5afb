"""The Python stack of the thread that runs the user's code, from inside its process or from outside."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path
from types import FrameType

_MOST_FRAMES = 15
_FILE = "raygpu-stack"
_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 11  # one that no scheduler or library is known to use
_DUMP_S = 0.5
# By module and function. Some of these modules also have wrappers that are on the stack while compiled code runs.
_COMPILER = re.compile(
    r"torch\._dynamo\.convert_frame:|torch\._inductor\.compile_fx:.*compile|torch\.utils\.cpp_extension:"
    r"|triton\.compiler\.compiler:compile|triton\.runtime\.autotuner:_bench"
)


def frames(thread: int | None) -> list[tuple[FrameType, int]]:
    """Each with its line, from the outermost call in."""
    top = sys._current_frames().get(thread or 0)
    return list(traceback.walk_stack(top))[::-1] if top else []


def is_compiling() -> bool:
    """In any thread, as autograd compiles a backward pass in one of its own."""
    return any(map(_compiles, sys._current_frames().values()))


def _compiles(top: FrameType) -> bool:
    """A wait for an extension's build lock does not count, as a builder that was killed leaves its lock behind."""
    names = [f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}" for frame, _ in traceback.walk_stack(top)]
    return "torch.utils.file_baton:wait" not in names and any(map(_COMPILER.match, names))


def text(thread: int | None) -> tuple[str, ...]:
    lines = [f'File "{f.f_code.co_filename}", line {line} in {f.f_code.co_name}' for f, line in frames(thread)]
    return _shortened(lines)


def own_line(frames: list[tuple[FrameType, int]]) -> str:
    """The innermost one that is not of Python or an installed package. Empty if there is none."""
    for frame, line in reversed(frames):
        if not re.search(r"-packages/|/lib/python3|/raygpu/|^<frozen", name := frame.f_code.co_filename):
            return f"{name}, line {line}"
    return ""


def _shortened(lines: list[str]) -> tuple[str, ...]:
    """From the user's own function on. Python's, Ray's and raygpu's frames around it say nothing."""
    first = next((n for n, line in enumerate(lines) if not re.search(r'/(ray|raygpu)/|/threading\.py"', line)), 0)
    lines = lines[first:]
    if len(lines) > _MOST_FRAMES:
        lines[_MOST_FRAMES // 3 : -2 * _MOST_FRAMES // 3] = ["..."]
    return tuple(lines)


@functools.cache
def _dump_file() -> int | None:
    """faulthandler needs no GIL, so it can write the stacks when a hung call holds that."""
    if not hasattr(os, "memfd_create"):
        return None
    faulthandler.register(_SIGNAL, file := os.memfd_create(_FILE))
    return file


def offer_dump(thread: int) -> None:
    """Let `dumped` find this thread's stack."""
    if (file := _dump_file()) is not None:
        os.lseek(file, os.pwrite(file, b"%016x\n" % thread, 0), os.SEEK_SET)


def dumped(pid: int) -> tuple[str, ...]:
    """Only for a process in which no Python thread can run, as the dump reads their stacks without a lock."""
    with contextlib.suppress(OSError, StopIteration):
        path = next(each for each in Path(f"/proc/{pid}/fd").iterdir() if _FILE in os.path.realpath(each))
        os.truncate(path, len(path.read_bytes().partition(b"\n")[0]) + 1)
        os.kill(pid, _SIGNAL)
        time.sleep(_DUMP_S)
        thread, _, dump = path.read_text(errors="replace").partition("\n")
        block = dump.rpartition(f"0x{thread}")[2].partition("\n\n")[0]
        return _shortened([line.strip() for line in block.splitlines()[:0:-1]])
    return ()
