"""`mx.fast.metal_kernel`, with the signature that MLX writes around a kernel's body."""

import ctypes
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from tests.metal.emulator.compiler import KernelError, compile_kernel, runtime

_TYPES = {mx.float32: "float", mx.float16: "float16_t", mx.bfloat16: "bfloat16_t", mx.bool_: "bool"}
_TYPES |= {getattr(mx, f"{u}int{n}"): f"{u}int{n}_t" for u in ("", "u") for n in (8, 16, 32, 64)}
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}
_ATTRIBUTES = {
    "thread_position_in_grid": "uint3",
    "thread_position_in_threadgroup": "uint3",
    "threadgroup_position_in_grid": "uint3",
    "threads_per_threadgroup": "uint3",
    "thread_index_in_simdgroup": "uint",
    "simdgroup_index_in_threadgroup": "uint",
}
_THREADGROUP_VARIABLE = re.compile(r"\bthreadgroup (\w+) (\w+)((?:\[[^\]]*\])*);")
_MOST_BUFFERS, _MOST_THREADS, _MOST_BYTES = 31, 1024, 2**27


class _Buffer(NamedTuple):
    name: str
    pointee: str
    data: bytes
    is_scalar: bool = False


@dataclass
class Kernel:
    name: str
    input_names: list
    output_names: list
    source: str
    header: str = ""
    ensure_row_contiguous: bool = True

    def __call__(self, *, inputs, output_shapes, output_dtypes, grid, threadgroup, template=()):
        mx.eval(inputs)
        given = zip(self.input_names, inputs, strict=True)
        reads = [buffer for name, value in given for buffer in self._input_buffers(name, value)]
        wanted = list(zip(self.output_names, output_shapes, output_dtypes, strict=True))
        writes = [
            _Buffer(name, f"device {_TYPES[dtype]}", bytes(math.prod(shape) * dtype.size))
            for name, shape, dtype in wanted
        ]
        _check_limits(reads + writes, grid, threadgroup)
        entry = compile_kernel(self._text(reads + writes, template))

        runtime().emu_reset()
        for buffer in reads:
            ctypes.memmove(_place(buffer, writable=False), buffer.data, len(buffer.data))
        addresses = [_place(buffer, writable=True) for buffer in writes]
        triple = ctypes.c_uint * 3
        if error := runtime().emu_launch(entry, triple(*grid), triple(*threadgroup)):
            raise KernelError(f"{self.name}: {error.decode()}")

        outputs = []
        for index, (name, shape, dtype) in enumerate(wanted):
            if (byte := runtime().emu_first_unwritten(len(reads) + index)) >= 0:
                raise KernelError(f"{self.name}: {name}[{byte // dtype.size}] is never written")
            data = ctypes.string_at(addresses[index], len(writes[index].data))
            outputs.append(mx.array(np.frombuffer(data, np.uint8)).view(dtype).reshape(shape))
        # A meter that watches `mx.eval` must see one op, however many outputs there are.
        mx.eval(outputs[0])
        for output in outputs[1:]:
            memoryview(output)
        return outputs

    def _input_buffers(self, name, value):
        array = value if isinstance(value, mx.array) else mx.array(value)
        bits = np.asarray(array.view(_UNSIGNED[array.itemsize]))
        if self.ensure_row_contiguous:
            bits = bits.copy(order="C")
        last = sum(
            (size - 1) * stride for size, stride in zip(bits.shape, bits.strides, strict=True)
        )
        data = ctypes.string_at(bits.ctypes.data, last + bits.itemsize)
        space = "constant" if array.size < 8 else "device"
        yield _Buffer(name, f"const {space} {_TYPES[array.dtype]}", data, array.ndim == 0)
        if f"{name}_shape" in self.source:
            yield _Buffer(f"{name}_shape", "constant int", np.int32(bits.shape).tobytes())
        if f"{name}_strides" in self.source:
            strides = np.int64(bits.strides) // bits.itemsize
            yield _Buffer(f"{name}_strides", "constant int64_t", strides.tobytes())

    def _text(self, buffers, template):
        parameters, arguments = [], []
        for index, buffer in enumerate(buffers):
            parameters.append(f"{buffer.pointee}{'&' if buffer.is_scalar else '*'} {buffer.name}")
            arguments.append(f"{'*' * buffer.is_scalar}({buffer.pointee}*)buffers[{index}]")
        for name, kind in _ATTRIBUTES.items():
            if name in self.source:
                parameters.append(f"{kind} {name}")
                arguments.append(f"place->{name}")
        declared, chosen = _template(template)
        return (
            f'#line 1 "header"\n{_rewrite(self.header)}\n'
            f"{declared} void body({', '.join(parameters)}) {{\n"
            f'#line 1 "{self.name}"\n{_rewrite(self.source)}\n}}\n'
            'extern "C" void entry(const size_t* buffers, const emu::Place* place) {\n'
            f"  body{chosen}({', '.join(arguments)});\n}}\n"
        )


def _template(template):
    if not template:
        return "", ""
    names, values = [], []
    for name, value in template:
        if not isinstance(value, mx.Dtype | int):
            raise KernelError(f"template parameter {name} must be a dtype, a bool or an int")
        is_type = isinstance(value, mx.Dtype)
        names.append(f"{'typename' if is_type else type(value).__name__} {name}")
        values.append(_TYPES[value] if is_type else str(int(value)))
    return f"template <{', '.join(names)}>", f"<{', '.join(values)}>"


def _rewrite(text):
    """The one edit to a kernel's text: a threadgroup variable becomes a view of shared memory."""
    return _THREADGROUP_VARIABLE.sub(r"EMU_THREADGROUP(\1, \2, \3);", text)


def _check_limits(buffers, grid, threadgroup):
    if len(buffers) > _MOST_BUFFERS:
        raise KernelError(f"{len(buffers)} buffers are more than Metal's {_MOST_BUFFERS}")
    if math.prod(threadgroup) > _MOST_THREADS:
        raise ValueError(f"a threadgroup has at most {_MOST_THREADS} threads")
    if min(*grid, *threadgroup) < 1:
        raise KernelError("the grid is empty")
    if any(len(buffer.data) > _MOST_BYTES for buffer in buffers):
        raise KernelError("a buffer is too large to emulate")


def _place(buffer, writable):
    return runtime().emu_add_buffer(buffer.name.encode(), len(buffer.data), writable)
