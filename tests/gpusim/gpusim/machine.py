"""The machine file: where it is, what it may contain."""

import json
import os
import re

_NUMBER = (int, float)
_INIT = {"error": int, "times": int, "every": int, "hang_s": _NUMBER}
_GPU = {
    "name": re.compile(r"[\w .-]{1,95}", re.ASCII),
    "uuid": re.compile(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
    "capability": re.compile(r"\d+\.\d"),
    "memory_mib": int,
    "context_mib": int,
    "reserved_mib": int,
    "utilization": int,
    "compute_mode": {"default", "exclusive_process", "prohibited"},
    "mig": bool,
    "no_process_utilization": bool,
    "lost": bool,
    "speed": _NUMBER,
    "pcie_width": int,
    "broken_peers": [int],
    "needs_reset": bool,
    "unified_memory": {"integrated", "numa"},
    "page_cache_mib": int,
    "ecc_corrected": int,
    "ecc_uncorrected": int,
    "init": _INIT,
    "kernel": {
        "ok",
        "no_image",
        "ecc",
        "contained",
        "illegal_address",
        "launch_failure",
        "wrong_result",
        "wrong_product",
        "hang",
    },
    "kernel_times": int,
    "xids": [int],
    "remapped_rows": {"uncorrectable": int, "pending": bool, "failed": bool},
    "recovery_action": int,
    "clock_event_reasons": int,
    "foreign": [{"pid": int, "mib": int, "release_after_s": _NUMBER, "mps": bool}],
}
_MACHINE = {
    "gpus": [_GPU],
    "driver": {"ok", "absent", "not_loaded", "stub", "mismatch"},
    "driver_version": re.compile(r"[\d.]{1,31}"),
    "cuda_driver_version": int,
    "torch_build": {"cuda", "cpu"},
    "broken_library": {"cublas", "cudnn"},
    "small_shm": bool,
    "nccl_interface": re.compile(r"[\w.-]{1,15}"),
    "torch_errors": {"2.12", "2.13"},
    "init": _INIT,
}
MAX_GPUS = 32
_MAX_BYTES = 32767  # the buffer in native/machine.h
_cache = (None, None)


def _validate(value, rule, where):
    if isinstance(rule, dict) and isinstance(value, dict):
        for key, member in value.items():
            if key not in rule:
                raise ValueError(f"{where}: unknown key {key!r} (known: {', '.join(rule)})")
            _validate(member, rule[key], f"{where}.{key}")
    elif isinstance(rule, list) and isinstance(value, list):
        if len(value) > MAX_GPUS:
            raise ValueError(f"{where}: more than {MAX_GPUS} entries")
        for index, member in enumerate(value):
            _validate(member, rule[0], f"{where}[{index}]")
    elif isinstance(rule, set):
        if not isinstance(value, str) or value not in rule:
            raise ValueError(f"{where}: {value!r} is not one of {', '.join(sorted(rule))}")
    elif isinstance(rule, re.Pattern):
        if not isinstance(value, str) or not rule.fullmatch(value):
            raise ValueError(f"{where}: {value!r} is not a string matching {rule.pattern}")
    elif isinstance(rule, (dict, list)) or not isinstance(value, rule) or value < 0:
        raise ValueError(f"{where}: {value!r} has the wrong type or is negative")


def load(path):
    """Read and validate a machine file."""
    with open(path, "rb") as file:
        text = file.read()
    if len(text) > _MAX_BYTES:
        raise ValueError(f"the machine file is larger than {_MAX_BYTES} bytes")
    machine = json.loads(text)
    _validate(machine, _MACHINE, "machine")
    return machine


def current():
    """This process's machine, read again whenever the file changes."""
    global _cache
    path = os.environ["GPUSIM_MACHINE"]
    stat = os.stat(path)
    stamp = (path, stat.st_ino, stat.st_mtime_ns, stat.st_size)
    if _cache[0] != stamp:
        _cache = (stamp, load(path))
    return _cache[1]


def name():
    """The machine's identity: its file name up to the first dot."""
    return os.path.basename(os.environ["GPUSIM_MACHINE"]).partition(".")[0]
