"""The gated delta rule, with its state captured at chosen rows."""

from collections.abc import Sequence

import mlx.core as mx

from ds4.metal.library import Library, integers

SLOTS = 8
"""States that one launch can capture."""

_LANES = 8
_INPUTS = ["q", "k", "v", "decay", "beta", "state", "stops"]


def covers(key_size: int, value_size: int) -> bool:
    """Whether state rows fit their lanes' registers, and fill whole SIMD groups."""
    return key_size % 32 == 0 and key_size <= 256 and value_size % 4 == 0


def gated_delta(
    library: Library, inputs: Sequence[mx.array], state: mx.array, stops: Sequence[int]
) -> tuple[mx.array, list[mx.array]]:
    """The outputs for q, k, v, decay and beta, and a new buffer with the state at each stop."""
    if len(stops) <= SLOTS:
        return _launch(library, inputs, state, stops, slots=1 if len(stops) == 1 else SLOTS)
    outputs, states, start = [], [state], 0
    for index in range(0, len(stops), SLOTS):
        own = [stop - start for stop in stops[index : index + SLOTS]]
        rows = [array[:, start : start + own[-1]] for array in inputs]
        output, captured = _launch(library, rows, states[-1], own, SLOTS)
        outputs.append(output)
        states += captured
        start += own[-1]
    return mx.concatenate(outputs, axis=1), states[1:]


def _launch(
    library: Library, inputs: Sequence[mx.array], state: mx.array, stops: Sequence[int], slots: int
) -> tuple[mx.array, list[mx.array]]:
    q, _, v, _, _ = inputs
    _, heads, value_size, key_size = state.shape
    names = [f"state{slot}" for slot in range(slots)]
    kernel = library.kernel("gated_delta", _INPUTS, ["out", *names], {"STATES": ", ".join(names)})
    # Idle slots get one float each, so that one compiled kernel serves any number of stops.
    output, *states = kernel(
        inputs=[*inputs, state, integers(*stops)],
        template=[
            ("T", q.dtype),
            ("KEY_HEADS", q.shape[2]),
            ("KEY_SIZE", key_size),
            ("HEADS", heads),
            ("VALUE_SIZE", value_size),
            ("SLOTS", slots),
        ],
        grid=(heads * value_size * _LANES, 1, 1),
        threadgroup=(128, 1, 1),
        output_shapes=[v.shape, *[state.shape] * len(stops), *[(1,)] * (slots - len(stops))],
        output_dtypes=[q.dtype, *[mx.float32] * slots],
    )
    return output, states[: len(stops)]
