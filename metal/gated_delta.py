"""The gated-delta layer between its projections, in one launch for any number of sequences."""

from collections.abc import Sequence

import mlx.core as mx

from ds4.metal.library import Library, integers, scalar

_LANES = 4
_INPUTS = [
    *("projected", "history", "state"),
    *("convolution", "a_log", "dt_bias", "norm"),
    *("eps", "sizes"),
]
_OUTPUTS = ["out", "new_history", "new_state"]


def covers(key_size: int, value_size: int) -> bool:
    """Whether a state row fits its lanes' registers, and a head's rows fill one threadgroup."""
    return key_size % 16 == 0 and key_size <= 256 and value_size % 8 == 0 and value_size <= 128


def gated_delta(
    library: Library,
    projected: mx.array,
    history: mx.array,
    state: mx.array,
    weights: Sequence[mx.array],
    eps: float,
) -> tuple[mx.array, mx.array, mx.array]:
    """Returns the output, the new history and the new state.

    `weights` are the convolution, a_log, dt_bias and the norm. gated_delta.metal has the shapes.
    """
    sequences, rows, _ = projected.shape
    _, past, channels = history.shape
    _, heads, value_size, key_size = state.shape
    threads = _LANES * value_size
    output, history, state = library.kernel("gated_delta", _INPUTS, _OUTPUTS)(
        inputs=[projected, history, state, *weights, scalar(eps), integers(rows)],
        template=[
            ("T", projected.dtype),
            ("KEY_HEADS", (channels - heads * value_size) // (2 * key_size)),
            ("KEY_SIZE", key_size),
            ("HEADS", heads),
            ("VALUE_SIZE", value_size),
            ("TAPS", past + 1),
        ],
        grid=(heads * threads, sequences, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[(sequences, rows, heads * value_size), history.shape, state.shape],
        output_dtypes=[projected.dtype, projected.dtype, mx.float32],
    )
    return output, history, state
