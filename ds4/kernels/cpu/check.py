"""A quick comparison with the reference ops, since the user's compiler made these kernels."""

import mlx.core as mx

from ds4.kernels.cpu.build import BuildError
from ds4.kernels.layers import Block, FeedForward, Matrix, Norm, Quantization, Rotation
from ds4.kernels.ops import Ops
from ds4.kernels.reference_sampling import Draw
from ds4.kernels.segment import Segment

_WIDTH, _HEAD, _ROWS = 64, 16, 11
_TOLERANCE = 0.05
"""A share of the largest value, far above float16's rounding and far below a fault's error."""


def check_kernels(ops: Ops) -> None:
    """Raises BuildError if `ops` cannot be called, or gets another result."""
    expected = _exercise(Ops())
    try:
        actual = _exercise(ops)
    except (TypeError, RuntimeError) as error:
        raise BuildError("they were compiled for another C++ library than MLX's") from error
    for name, wanted in expected.items():
        if not mx.abs(actual[name] - wanted).max() <= _TOLERANCE * mx.abs(wanted).max():
            raise BuildError(f"their {name} does not match MLX's")


def _exercise(ops: Ops) -> dict[str, mx.array]:
    keys = iter(mx.random.split(mx.random.key(0), 16))

    def noise(*shape: int) -> mx.array:
        return mx.random.normal(shape, key=next(keys)).astype(mx.float16)

    def matrix(bits: int | None) -> Matrix:
        weight = noise(_WIDTH, _WIDTH) * _WIDTH**-0.5
        if bits is None:
            return Matrix(weight)
        codes, scales, biases = mx.quantize(weight, 32, bits)
        return Matrix(codes, Quantization(scales, biases, 32, bits))

    block = Block(
        attention_norm=Norm(noise(_WIDTH), 1e-5),
        query=matrix(4),
        key=matrix(4),
        value=matrix(4),
        head_size=_HEAD,
        query_norm=None,
        key_norm=None,
        rotation=Rotation(mx.arange(1.0, _HEAD // 2 + 1)),
        output=matrix(None),
        feed_forward_norm=Norm(noise(_WIDTH), 1e-5),
        feed_forward=FeedForward(matrix(8), matrix(8), matrix(4)),
    )
    x = noise(1, _ROWS, _WIDTH)
    q, k, v = ops.block_start(block)(x, 3)
    attended = ops.attend(q, [Segment(_ROWS, k, v, _ROWS)], _HEAD**-0.5)
    draws = [Draw(key, 1.0, top_k=20) for key in range(_ROWS)]
    return {
        "projection": mx.stack([q, k, v]),
        "attention": attended,
        "feed-forward layer": ops.block_end(block)(x, attended),
        "sampling": ops.sample(x[0], draws).astype(mx.float32),
    }
