"""Running a test in a fork, as CUDA and Ray start only once in a process."""

import atexit
import contextlib
import os
import sys
import tempfile
import traceback

import psutil
import pytest


@contextlib.contextmanager
def forked(function):
    """Call a function in a fork, which ends its Ray afterwards. The block runs meanwhile."""
    sys.stdout.flush()
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+") as failure:
        if not (child := os.fork()):
            status = 1
            atexit._clear()  # those are the parent's
            try:
                function()
                status = 0
            except BaseException:
                traceback.print_exc(file=failure)
                failure.flush()
            finally:
                with contextlib.suppress(BaseException):
                    if "ray" in sys.modules:
                        sys.modules["ray"].shutdown()
                    atexit._run_exitfuncs()
                    sys.stdout.flush()
                    sys.stderr.flush()
                os._exit(status)
        try:
            yield
            status = os.waitpid(child, 0)[1]
        except BaseException:
            for process in [*psutil.Process(child).children(recursive=True), psutil.Process(child)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            raise
        failure.seek(0)
        if status:
            pytest.fail(failure.read() or f"the process ended with status {status}", pytrace=False)
