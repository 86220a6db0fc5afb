"""The driver API's contexts, memory and kernels. `native/cuda.c` leads those calls here. It needs no torch."""

import ctypes
import re
import threading

from . import runtime

_INVALID_CONTEXT, _INVALID_PTX = 201, 218
_thread = threading.local()
_buffers, _modules = {}, []


def _store(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def _stack():
    return vars(_thread).setdefault("contexts", [])


def _card():
    return runtime.cards()[_stack()[-1] - 1].touch()


def cuDevicePrimaryCtxGetState(device, flags, active):
    _store(active, runtime.cards()[device].context is not None, ctypes.c_int)


def cuDevicePrimaryCtxRetain(out, device, _):
    runtime.cards()[device].touch()
    _store(out, device + 1)


def cuCtxPushCurrent_v2(context, *_):
    _stack().append(context)


def cuCtxPopCurrent_v2(out, *_):
    _store(out, _stack().pop())


def cuMemGetInfo_v2(free, total, _):
    for address, value in zip((free, total), _card().memory_info(), strict=True):
        _store(address, value)


def cuMemAlloc_v2(out, size, _):
    _card()
    buffer = ctypes.create_string_buffer(size)
    _buffers[ctypes.addressof(buffer)] = buffer
    _store(out, ctypes.addressof(buffer))


def cuMemFree_v2(address, *_):
    del _buffers[address]


def cuMemcpyHtoD_v2(target, source, size):
    _card()
    ctypes.memmove(target, source, size)


cuMemcpyDtoH_v2 = cuMemcpyHtoD_v2

_ARITHMETIC = {
    "cvta": lambda a: a,
    "mov": lambda a: a,
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "mad": lambda a, b, c: a * b + c,
}


def cuModuleLoadData(out, image, _):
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


def cuModuleGetFunction(out, module, _):
    _store(out, module)


def cuLaunchKernel(function, threads, parameters):
    is_wrong, (names, program) = _card().launch("ptx"), _modules[function - 1]
    pointers = (ctypes.c_uint64 * len(names)).from_address(parameters)
    given = {name: ctypes.c_uint64.from_address(each).value for name, each in zip(names, pointers, strict=True)}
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


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint64] * 3)
def _call(name, *arguments):
    try:
        return globals()[name.decode()](*arguments) or 0
    except IndexError:
        return _INVALID_CONTEXT
    except RuntimeError as error:
        return error.error_code


ctypes.c_void_p.in_dll(runtime._driver, "gpusim_python_half").value = ctypes.cast(_call, ctypes.c_void_p).value
