"""In a worker or daemon of Ray's that is starting: hand over to a fork of `server.py`, and end as that fork does."""

import gc
import os
import sys

gc.set_threshold(100_000)  # a fifth of an import of torch goes on collecting garbage

_SCRIPTS = (
    "/setup_worker.py",
    "/default_worker.py",
    "/ray/_private/log_monitor.py",
    "/ray/autoscaler/_private/monitor.py",
    "/ray/dashboard/agent.py",
    "/ray/dashboard/dashboard.py",
    "/runtime_env/agent/main.py",
)


def _hand_over(address):
    import marshal
    import socket

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [marshal.dumps((sys.argv, dict(os.environ), sys.path, os.getcwd()))], [0, 1, 2])
        os._exit(int(server.recv(10) or 1))


if os.environ.get("WARM_START") and sys.argv[0].endswith(_SCRIPTS):
    _hand_over(os.environ["WARM_START"])
