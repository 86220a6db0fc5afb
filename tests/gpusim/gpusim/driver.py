"""The driver API's contexts, memory and kernels. `native/cuda.c` leads those calls here. It needs no torch."""

import ctypes
import functools
import re
import threading

from . import runtime

_INVALID_VALUE, _INVALID_CONTEXT, _INVALID_PTX, _NOT_READY = 1, 201, 218, 600
_WARP = 32
_thread = threading.local()
_buffers, _modules, _registered, _streams = {}, [], set(), []


def _store(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def _stack():
    return vars(_thread).setdefault("contexts", [])


def _card():
    return runtime.cards()[_stack()[-1] - 1].touch()


def cuDevicePrimaryCtxGetState(device, flags, active):
    _store(active, runtime.cards()[device].context is not None, ctypes.c_int)


def cuDevicePrimaryCtxRetain(out, device):
    runtime.cards()[device].touch()
    _store(out, device + 1)


def cuCtxPushCurrent_v2(context):
    _stack().append(context)


def cuCtxPopCurrent_v2(out):
    _store(out, _stack().pop())


def cuMemGetInfo_v2(free, total):
    for address, value in zip((free, total), _card().memory_info(), strict=True):
        _store(address, value)


def cuMemAlloc_v2(out, size):
    _card()
    buffer = ctypes.create_string_buffer(size)
    _buffers[ctypes.addressof(buffer)] = buffer
    _store(out, ctypes.addressof(buffer))


def cuMemFree_v2(address):
    del _buffers[address]


def cuMemcpyHtoD_v2(target, source, size):
    _card()
    ctypes.memmove(target, source, size)


cuMemcpyDtoH_v2 = cuMemcpyHtoD_v2


def cuMemHostRegister_v2(address):
    _card()
    _registered.add(address)


def cuMemHostGetDevicePointer_v2(out, address):
    _card()
    return _store(out, address) if address in _registered else _INVALID_VALUE


def cuStreamCreate(out):
    _card()
    _streams.append([])
    _store(out, len(_streams))


def cuStreamQuery(stream):
    """A kernel in a stream of its own runs when it is asked for, so its errors and hangs show here, as real ones do."""
    card, queue = _card(), _streams[stream - 1]
    if queue and card.settings().get("kernel") == "hang":
        return _NOT_READY
    while queue:
        queue.pop(0)()
    return None


_ARITHMETIC = {
    "cvta": lambda a: a,
    "mov": lambda a: a,
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "mad": lambda a, b, c: a * b + c,
}


def cuModuleLoadData(out, image):
    """PTX with one entry, no branch, and 32-bit integers in memory."""
    card, text = _card(), ctypes.string_at(image).decode()
    if card.settings().get("kernel") == "no_image":
        return 209
    head, _, body = text.partition("{")
    lines = [re.split(r"[\s,\[\]]+", line.strip().rstrip("]")) for line in body.split(";")[:-1]]
    program = [line for line in lines if line[0] not in (".reg", "ret")]
    if any(line[0].partition(".")[0] not in {*_ARITHMETIC, "ld", "st"} for line in program):
        return _INVALID_PTX
    _modules.append((re.findall(r"\.param \.u64 (\w+)", head), program))
    return _store(out, len(_modules))


def cuModuleGetFunction(out, module):
    _store(out, module)


def cuLaunchKernel(function, threads, parameters, stream):
    card, (names, program) = _card(), _modules[function - 1]
    pointers = (ctypes.c_uint64 * len(names)).from_address(parameters)
    given = {name: ctypes.c_uint64.from_address(each).value for name, each in zip(names, pointers, strict=True)}
    run = functools.partial(_run, card, program, given, threads)
    return _streams[stream - 1].append(run) if stream else run()


def _run(card, program, given, threads):
    is_wrong = card.launch("ptx", is_brief=threads <= _WARP)
    for thread in range(threads):
        values = {**given, "%tid.x": thread}
        for name, target, *sources in program:
            operands = [values[each] if each in values else int(each) for each in sources]
            if name.startswith("st.global"):
                _store(values[target], operands[0] + (is_wrong and not thread), ctypes.c_int)
            elif name.startswith("ld.global"):
                values[target] = ctypes.c_int.from_address(operands[0]).value
            else:
                values[target] = _ARITHMETIC.get(name.partition(".")[0], int)(*operands)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint64] * 4)
def _call(name, *arguments):
    try:
        function = globals()[name.decode()]
        return function(*arguments[: function.__code__.co_argcount]) or 0
    except IndexError:
        return _INVALID_CONTEXT
    except RuntimeError as error:
        return error.error_code


ctypes.c_void_p.in_dll(runtime._driver, "gpusim_python_half").value = ctypes.cast(_call, ctypes.c_void_p).value
