"""Run this folder's tests on the CUDA build of torch that this Python has, once for each of torch's allocators.

Further arguments go to pytest. NVML is gpusim's, and CUDA's device calls go to `stand_in.c`.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ALLOCATORS = {
    "native": {},
    "expandable_segments": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    "cudaMallocAsync": {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"},
    "pluggable": {},  # conftest.py installs it
}


def build(library):
    """With the headers of the CUDA that torch was built for, as the layout of its structures varies."""
    header = next(Path(sysconfig.get_path("purelib"), "nvidia").glob("*/include/driver_types.h"), None)
    if header is None:
        sys.exit(f"{sys.executable} has no CUDA build of torch.")
    flags = ["-shared", "-fPIC", "-Wall", "-Wl,-soname,libcuda.so.1", f"-I{header.parent}"]
    subprocess.run(["gcc", *flags, "-o", library, HERE / "stand_in.c"], check=True)


def main():
    statuses = []
    with tempfile.TemporaryDirectory() as folder:
        build(library := Path(folder, "stand_in.so"))
        Path(folder, "libcuda.so").symlink_to(library)  # torch 2.1.0 asks for this name
        machine = Path(folder, "machine.json")
        machine.write_text(json.dumps({"gpus": [{"uuid": "GPU-00000000-0000-0000-0000-000000000000"}]}))
        command = [sys.executable, HERE.parent / "gpusim/bin/gpusim", "--real-torch", "--machine", machine, "--"]
        command += ["env", f"LD_PRELOAD={library}", sys.executable, "-m", "pytest", "--confcutdir", HERE, HERE]
        for allocator, variables in ALLOCATORS.items():
            arguments = [*command, f"--allocator={allocator}", *sys.argv[1:]]
            statuses.append(
                subprocess.run(arguments, env={**os.environ, "LD_LIBRARY_PATH": folder, **variables}).returncode
            )
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
