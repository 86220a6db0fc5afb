"""Each test runs in a fork of a process that has imported a CUDA build of torch. `run.py` starts this."""

import ctypes
import os

import pytest
import torch
from forking import forked


def pytest_addoption(parser):
    parser.addoption("--allocator", required=True)


def pytest_report_header(config):
    return f"torch {torch.__version__} for CUDA {torch.version.cuda}, with the {config.option.allocator} allocator"


class StandIn:
    """The controls of stand_in.c."""

    def __init__(self, allocator):
        self.allocator, self.path = allocator, os.environ["LD_PRELOAD"]
        self._library = ctypes.CDLL(self.path)
        self.answer([3 * n + 1 for n in range(1024)])

    def answer(self, numbers):
        """No kernel runs, so the tests say what the check's kernel is to have computed."""
        self._numbers = (ctypes.c_int * len(numbers))(*numbers)
        ctypes.c_void_p.in_dll(self._library, "read_back").value = ctypes.addressof(self._numbers)
        ctypes.c_size_t.in_dll(self._library, "read_back_size").value = ctypes.sizeof(self._numbers)

    def fail_launches(self, code):
        ctypes.c_int.in_dll(self._library, "launch_error").value = code

    @property
    def launches(self):
        return ctypes.c_long.in_dll(self._library, "launches").value

    def pluggable(self, malloc="plain_malloc"):
        return torch.cuda.memory.CUDAPluggableAllocator(self.path, malloc, "plain_free")


@pytest.fixture
def cuda(pytestconfig):
    return StandIn(pytestconfig.option.allocator)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    def call():
        if (cuda := pyfuncitem.funcargs.get("cuda")) and cuda.allocator == "pluggable":
            torch.cuda.memory.change_current_allocator(cuda.pluggable())
        pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames})

    with forked(call):
        return True


def pytest_collection_modifyitems(config, items):
    """A test that names allocators runs with those only."""
    others = [i for i in items if any(config.option.allocator not in m.args for m in i.iter_markers("allocators"))]
    config.hook.pytest_deselected(items=others)
    items[:] = [each for each in items if each not in others]
