"""Counts the work that Metal would be given, while MLX runs on a CPU.

Most launches are read from MLX's graph. The ops that Metal runs as one kernel, but a CPU as many
or not at all, are replaced by stand-ins that count one launch and return zeros. No count depends
on a value. `install` patches MLX for the rest of the process.
"""

import copy
import functools
import io
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta

from scripts.step_costs.models import STATE_HEADS, STATE_SIDE
from tests.metal import emulator

_VIEWS = {"Reshape", "Flatten", "Unflatten", "Contiguous", "Transpose", "Slice", "Split"}
_VIEWS |= {"Squeeze", "ExpandDims", "Broadcast", "AsStrided", "StopGradient", "Depends"}
"""Graph nodes that launch nothing. The first four may have to copy, which `_reshaping` counts."""
_UNSIGNED = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}

_evaluate, _view = mx.eval, mx.view
_zeros = functools.cache(mx.zeros)

Outputs = list[tuple[tuple[int, ...], mx.Dtype]]


class Mode(Enum):
    REAL = auto()
    """Ops compute their true values, as the checks at load need."""
    TIME = auto()
    """Stand-ins are lazy, so that Python does what it does on a Mac and little else."""
    COUNT = auto()
    """Stand-ins evaluate their inputs at once, to see how they lie in memory."""


class Meter:
    def __init__(self) -> None:
        self.mode = Mode.REAL
        self.totals: Counter[str] = Counter()
        self.ops: Counter[str] = Counter()
        """Launches by the name of their op."""
        self._device_seconds = 0.0
        self._queued: list[list[tuple[mx.array, mx.array]]] = []
        """For each submission not known to be done: its arrays, each with a hold on its buffer."""
        self._done: list[mx.array] = []
        self._launches_at_drain = 0

    def reading(self) -> Counter[str]:
        """The running totals, with each op's launches under "op NAME". Call it on MLX's thread."""
        python_ms = (time.thread_time() - self._device_seconds) * 1000
        by_op = {f"op {name}": count for name, count in self.ops.items()}
        return Counter({**self.totals, **by_op, "python_ms": python_ms})

    def install(self) -> None:
        mx.disable_compile()
        mx.eval, mx.async_eval = self._eval, self._async_eval
        for name, outputs, layout in [
            ("rms_norm", _like_input, _is_dense),
            ("rope", _like_input, _is_dense),
            ("scaled_dot_product_attention", _attention_output, _is_dense),
        ]:
            setattr(mx.fast, name, self._kernel(name, getattr(mx.fast, name), outputs, layout, 1))
        for name, outputs in [
            ("conv1d", _conv_output),
            ("quantized_matmul", _matmul_output),
            ("dequantize", _dequantized_output),
        ]:
            setattr(mx, name, self._kernel(name, getattr(mx, name), outputs, _is_row_major, 1))
        real = gated_delta.gated_delta_ops
        stand_in = self._kernel("gated_delta", real, _delta_outputs, _is_row_major, None)
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get("gated_delta_ops") is real:
                module.gated_delta_ops = stand_in
        emulator.metal_kernel = functools.partial(self._custom_kernel, emulator.metal_kernel)

    @contextmanager
    def running(self, mode: Mode) -> Iterator[None]:
        # A compiled function remembers the ops it first saw, so none is compiled with real ones.
        mx.enable_compile()
        self.mode = mode
        patches = self._counting_patches() if mode is Mode.COUNT else []
        originals = [(owner, name, getattr(owner, name)) for owner, name, _ in patches]
        for owner, name, wrap in patches:
            setattr(owner, name, _bind(wrap, getattr(owner, name)))
        try:
            yield
        finally:
            for owner, name, original in originals:
                setattr(owner, name, original)
            self.mode, self._queued, self._done = Mode.REAL, [], []
            mx.disable_compile()

    def _counting_patches(self) -> list[tuple[Any, str, Callable[..., Any]]]:
        reshapes = ("reshape", "flatten", "unflatten", "contiguous")
        reads = ("tolist", "item", "__bool__", "__int__", "__float__")
        return [
            *((mx, name, self._reshaping) for name in reshapes),
            *((mx.array, name, self._reshaping) for name in reshapes[:2]),
            *((mx, name, self._joining) for name in ("concatenate", "concat", "stack", "pad")),
            *((mx.array, name, self._reading) for name in reads),
            (mx.array, "__setitem__", self._writing),
        ]

    def _launch(self, op: str, count: int = 1) -> None:
        self.ops[op] += count
        self.totals["launches"] += count
        self.totals["weight_reads"] += op in ("quantized_matmul", "GatherQMM")

    def _copy(self, array: mx.array, reason: str) -> None:
        self._launch(f"copy {reason}")
        self.totals["implicit_copies"] += 1
        self.totals["bytes_copied"] += array.nbytes

    def _run(self, arrays: list[mx.array]) -> bool:
        """Count and evaluate what `arrays` still need. False while `mx.compile` traces them."""
        dot = io.StringIO()
        mx.export_to_dot(dot, *arrays)
        try:
            _evaluate(arrays)
        except ValueError:
            return False
        inputs = Counter(re.findall(r"-> (\d+)\n", dot.getvalue()))
        for node, op in re.findall(r'\{ (\d+) \[label ="([^"]+)"', dot.getvalue()):
            if op not in _VIEWS:
                name = "Compiled" if op.startswith("Compiled") else op
                self._launch(name, inputs[node] if op == "Concatenate" else 1)
        return True

    def _submit(self, arrays: list[mx.array]) -> None:
        started = time.thread_time()
        (self._run if self.mode is Mode.COUNT else _evaluate)(arrays)
        self._device_seconds += time.thread_time() - started

    def _async_eval(self, *trees: Any) -> None:
        arrays = _arrays(trees)
        self._submit(arrays)
        if self.mode is Mode.COUNT:
            # Metal holds each named array until the submission ends, so a write must copy it.
            self._queued.append([(array, copy.copy(array)) for array in arrays])

    def _eval(self, *trees: Any) -> None:
        arrays = _arrays(trees)
        self._submit(arrays)
        if self.mode is Mode.COUNT:
            self._wait_for(arrays)

    def _wait_for(self, arrays: list[mx.array]) -> None:
        """The host blocks. That is a drain if no later submission keeps the device busy."""
        awaited = set(map(id, arrays)) - set(map(id, self._done))
        if not awaited:
            return
        while awaited and self._queued:
            self._done = [array for array, _ in self._queued.pop(0)]
            awaited -= set(map(id, self._done))
        if not self._queued and self.totals["launches"] > self._launches_at_drain:
            self.totals["drains"] += 1
            self._launches_at_drain = self.totals["launches"]

    def _reading(self, read: Callable[..., Any], array: mx.array) -> Any:
        self._eval(array)
        return read(array)

    def _reshaping(self, op: Callable[..., mx.array], x: mx.array, *args: Any, **kw: Any) -> Any:
        result = op(x, *args, **kw)
        if self._run([result]) and x.size and _address(result) != _address(x):
            self._copy(result, "to reshape")
        return result

    def _joining(self, op: Callable[..., mx.array], parts: Any, *args: Any, **kw: Any) -> Any:
        result = op(parts, *args, **kw)
        if isinstance(parts, mx.array) or len(parts) > 1:
            self.totals["bytes_copied"] += result.nbytes
            self._note_states([result])
        return result

    def _writing(self, write: Callable[..., None], buffer: mx.array, index: Any, rows: Any) -> None:
        if not self._run([buffer]):
            return write(buffer, index, rows)
        before = _address(buffer)
        write(buffer, index, rows)
        self._run([buffer])
        if _address(buffer) != before:
            self._copy(buffer, "to write")
            self.totals["kv_buffers_copied"] += buffer.ndim == 4
        return None

    def _note_states(self, arrays: list[mx.array]) -> None:
        for array in arrays:
            if array.dtype == mx.float32 and array.shape[-2:] == (STATE_SIDE, STATE_SIDE):
                self.totals["states_written"] += array.size / (STATE_HEADS * STATE_SIDE**2)

    def _kernel(
        self,
        name: str,
        real: Callable[..., Any],
        outputs: Callable[..., Outputs],
        layout: Callable[[mx.array], bool],
        checked_inputs: int | None,
        single: bool = True,
    ) -> Callable[..., Any]:
        """One launch, and one more for each of the first inputs that does not have `layout`."""

        def stand_in(*args: Any, **kw: Any) -> Any:
            if self.mode is Mode.REAL:
                return real(*args, **kw)
            given = kw.get("inputs") or (*args, *kw.values())
            inputs = [x for x in given if isinstance(x, mx.array)]
            if self.mode is Mode.TIME:
                results = mx.depends([_zeros(*output) for output in outputs(*args, **kw)], inputs)
            else:
                results = self._count_kernel(name, inputs, outputs(*args, **kw))
                for x in inputs[:checked_inputs]:
                    if not layout(x):
                        self._copy(x, f"for {name}")
            return results[0] if single and len(results) == 1 else results

        return stand_in

    def _count_kernel(self, name: str, inputs: list[mx.array], outputs: Outputs) -> list[mx.array]:
        if not self._run(inputs):
            raise NotImplementedError(f"{name} inside mx.compile cannot be counted")
        results = [mx.zeros(*output) for output in outputs]
        _evaluate(results)
        self._launch(name)
        self._note_states(results)
        return results

    def _custom_kernel(self, build: Callable[..., Any], **definition: Any) -> Callable[..., Any]:
        checked_inputs = None if definition.get("ensure_row_contiguous", True) else 0
        name, real = definition["name"], build(**definition)
        return self._kernel(name, real, _declared_outputs, _is_row_major, checked_inputs, False)


def _bind(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, since only those become methods when set on a class."""
    return lambda *args, **kw: wrapper(original, *args, **kw)


def _arrays(trees: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(list(trees)) if isinstance(leaf, mx.array)]


def _memory(array: mx.array) -> np.ndarray:
    return np.asarray(_view(array, _UNSIGNED[array.itemsize]))


def _address(array: mx.array) -> int:
    return _memory(array).ctypes.data


def _is_row_major(array: mx.array) -> bool:
    return _memory(array).flags.c_contiguous


def _is_dense(array: mx.array) -> bool:
    """Whether its rows are whole and have no gaps between them, in any order."""
    memory = _memory(array)
    outer = sorted(range(memory.ndim - 1), key=lambda axis: -memory.strides[axis])
    return memory.transpose(*outer, -1).flags.c_contiguous


def _like_input(x: mx.array, *_: Any, **__: Any) -> Outputs:
    return [(x.shape, x.dtype)]


def _attention_output(q: mx.array, _: mx.array, v: mx.array, **__: Any) -> Outputs:
    return [((*q.shape[:-1], v.shape[-1]), q.dtype)]


def _conv_output(x: mx.array, weight: mx.array, *_: Any, **__: Any) -> Outputs:
    return [((x.shape[0], x.shape[1] - weight.shape[1] + 1, weight.shape[0]), x.dtype)]


def _matmul_output(x: mx.array, weight: mx.array, *_: Any, **__: Any) -> Outputs:
    return [((*x.shape[:-1], weight.shape[0]), x.dtype)]


def _dequantized_output(_: mx.array, scales: mx.array, *__: Any, **options: Any) -> Outputs:
    return [((*scales.shape[:-1], scales.shape[-1] * options["group_size"]), scales.dtype)]


def _delta_outputs(q: mx.array, k: mx.array, v: mx.array, *_: Any, **__: Any) -> Outputs:
    return [(v.shape, q.dtype), ((v.shape[0], *v.shape[2:], k.shape[-1]), mx.float32)]


def _declared_outputs(*, output_shapes: Any, output_dtypes: Any, **_: Any) -> Outputs:
    return list(zip(map(tuple, output_shapes), output_dtypes, strict=True))
