"""CUDA's errors, in the whole texts of torch 2.13 with libcudart 13.0. `selftest.py --cuda-python` compares them."""

import sys

# cudaGetErrorName without its "cudaError", and cudaGetErrorString.
ERRORS = {
    2: ("MemoryAllocation", "out of memory"),
    34: ("StubLibrary", "CUDA driver is a stub library"),
    46: ("DevicesUnavailable", "CUDA-capable device(s) is/are busy or unavailable"),
    101: ("InvalidDevice", "invalid device ordinal"),
    209: ("NoKernelImageForDevice", "no kernel image is available for execution on the device"),
    214: ("ECCUncorrectable", "uncorrectable ECC error encountered"),
    226: ("Contained", "Invalid access of peer GPU memory over nvlink or a hardware error"),
    700: ("IllegalAddress", "an illegal memory access was encountered"),
    710: ("Assert", "device-side assert triggered"),
    719: ("LaunchFailure", "unspecified launch failure"),
    802: ("SystemNotReady", "system not yet initialized"),
    803: ("SystemDriverMismatch", "system has unsupported display driver / cuda driver combination"),
    804: ("CompatNotSupportedOnDevice", "forward compatibility was attempted on non supported HW"),
    805: ("MpsConnectionFailed", "MPS client failed to connect to the MPS control daemon or the MPS server"),
    806: ("MpsRpcFailure", "the remote procedural call between the MPS server and the MPS client failed"),
    807: ("MpsServerNotReady", "MPS server is not ready to accept new MPS client requests"),
    808: ("MpsMaxClientsReached", "the hardware resources required to create MPS client have been exhausted"),
    809: (
        "MpsMaxConnectionsReached",
        "the hardware resources required to support device connections have been exhausted",
    ),
    810: ("MpsClientTerminated", "the MPS client has been terminated by the server"),
}
OUT_OF_MEMORY_ADVICE = (
    "If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid "
    "fragmentation.  See documentation for Memory Management  "
    "(https://docs.pytorch.org/docs/stable/notes/cuda.html#optimizing-memory-usage-with-pytorch-cuda-alloc-conf)"
)
_ENDINGS = {
    "2.13": "For more detailed error information, run with CUDA_LOG_FILE=stderr\n",
    "2.12": "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might "
    "be incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n",
}


def cuda_error(code, torch_version="2.13"):
    name, text = ERRORS[code]
    help_page = "https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html"
    hint = f"Search for `cudaError{name}' in {help_page} for more information."
    hint = "GPU device may be out of range, do you have enough GPUs?" if code == 101 else hint
    kind = getattr(sys.modules.get("torch"), "AcceleratorError", RuntimeError)
    error = kind(f"CUDA error: {text}\n{hint}\n{_ENDINGS[torch_version]}")
    error.error_code = code
    return error


def init_message(code, driver_version):
    """What torch says when the driver does not start."""
    download = "http://www.nvidia.com/Download/index.aspx"
    if code == 35 and not driver_version:
        return (
            "Found no NVIDIA driver on your system. "
            f"Please check that you have an NVIDIA GPU and installed a driver from {download}"
        )
    return {
        3: "CUDA driver initialization failed, you might not have a CUDA gpu.",
        35: f"The NVIDIA driver on your system is too old (found version {driver_version}). Please update your GPU "
        f"driver by downloading and installing a new version from the URL: {download} Alternatively, go to: "
        "https://pytorch.org to install a PyTorch version that has been compiled with your version of the CUDA driver.",
        100: "No CUDA GPUs are available",
        999: "CUDA unknown error - this may be due to an incorrectly set up environment, e.g. changing env "
        "variable CUDA_VISIBLE_DEVICES after program start. Setting the available devices to be zero.",
    }.get(code) or (
        "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling NumCudaDevices() "
        f"that might have already set an error? Error {code}: {ERRORS.get(code, ['unrecognized error code'])[-1]}"
    )
