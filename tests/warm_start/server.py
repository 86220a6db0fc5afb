"""Imports Ray and torch once, and forks each of Ray's workers and daemons, which would spend seconds on that.

A fork takes over the arguments, environment and streams of the process that Ray started, and runs Ray's own script.
It has not imported raygpu, and has not touched CUDA.
"""

import contextlib
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys

PRELOADED = "ray.tune ray.train.torch ray.rllib.algorithms.ppo torch._dynamo".split()


def serve(listener):
    """Returns only in a fork, with what it is to become. Ends with its standard input."""
    callers = {}
    while True:
        ready = select.select([sys.stdin, listener, *callers.values()], [], [], 0.02)[0]
        if sys.stdin in ready:
            sys.exit()
        for pid, caller in list(callers.items()):
            if caller in ready:  # the process that Ray knows has been ended
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with callers.pop(pid), contextlib.suppress(OSError):
                    caller.send(b"%d" % (os.waitstatus_to_exitcode(status) % 256))
        if listener in ready:
            caller = listener.accept()[0]
            message, streams, *_ = socket.recv_fds(caller, 1 << 20, 3)
            if not message:
                caller.close()
            elif pid := os.fork():
                callers[pid] = caller
            else:
                for each in listener, caller, *callers.values():
                    each.close()
                return streams, *marshal.loads(message)
            for stream in streams:
                os.close(stream)


def main():
    own_path = list(sys.path)
    for name in PRELOADED:
        importlib.import_module(name)
    added = [entry for entry in sys.path if entry not in own_path]
    gc.freeze()

    streams, argv, variables, path, folder = serve(socket.socket(fileno=int(sys.argv[1])))
    os.setpgid(0, 0)  # Ray ends a worker's whole group
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv[:], sys.path[:] = argv, [*added, os.path.dirname(argv[0]), *path]
    importlib.invalidate_caches()
    sys.modules["ray"]._private.worker.global_worker.__init__()  # it notes the node's mask, when Ray is imported
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
