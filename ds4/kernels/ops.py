"""The op interface. These bodies are the reference ops that every custom kernel must match.

A backend subclasses Ops, overrides what it speeds up, and hands any call that it does not
cover back to `super()`.
"""

from collections.abc import Callable, Sequence

import mlx.core as mx
from mlx import nn

from ds4.kernels import gated_delta, reference_sampling, whole_attention
from ds4.kernels.decode_step import DecodeStep
from ds4.kernels.gated_delta import DeltaResult, DeltaWeights
from ds4.kernels.layers import (
    AddNorm,
    Block,
    BlockEnd,
    BlockStart,
    FeedForward,
    Heads,
    Layer,
    LayerNorm,
    Matrix,
    Norm,
    Offset,
    Prologue,
    Rope,
    Rotation,
)
from ds4.kernels.reference_8bit import Rows8, dequantize, quantize
from ds4.kernels.reference_sampling import Draw
from ds4.kernels.segment import Segment, split_rows
from ds4.kernels.verdict import Verdict

_ACTIVATIONS: dict[str, Layer] = {
    "silu": lambda x: x * mx.sigmoid(x),
    "gelu": nn.gelu,
    "gelu_tanh": nn.gelu_approx,
}


class Ops:
    name = "plain ops"

    attends_alone = False
    """Whether `attend` beats stock attention even for a lone sequence."""

    speeds_up_layers = False
    """Whether the callables from `linear` to `block_end` beat a model's own modules."""

    fuses_decode = False
    """Whether `add_norm` and `attention_prologue` may take fewer launches than a model's code."""

    def calibrate(
        self, warmup: Callable[[], None], step: DecodeStep | None = None
    ) -> tuple[Verdict, ...]:
        """Decides which kernels run, before serving, and returns the verdicts.

        Each kernel is checked for the shapes that `warmup` passes to these ops. Those that pass
        are then checked together on `step`.
        """
        return ()

    def attend(
        self,
        queries: mx.array,
        segments: Sequence[Segment],
        scale: float,
        sinks: mx.array | None = None,
    ) -> mx.array:
        """Attention for each segment's rows, in the layout of `queries`.

        That is [1, heads, rows, size] for one segment, or packed as [all rows, heads, 1, size].
        """
        packed, outputs = queries.shape[0] > 1, []
        parts = split_rows(queries, [segment.rows for segment in segments])
        for own, segment in zip(parts, segments, strict=True):
            keys, values, mask = segment.visible()
            output = mx.fast.scaled_dot_product_attention(
                own, keys, values, scale=scale, mask=mask, sinks=sinks
            )
            outputs.append(output.swapaxes(0, 2) if packed and segment.rows > 1 else output)
        return mx.concatenate(outputs) if len(outputs) > 1 else outputs[0]

    def attend_masked(
        self,
        queries: mx.array,
        segment: Segment,
        mask: mx.array,
        scale: float,
        sinks: mx.array | None = None,
    ) -> mx.array:
        """Attention for one segment, under a boolean [rows, length] mask in place of its window.

        The mask must show each row its own key, and hide later ones.
        """
        keys, values = (x[..., : segment.length, :] for x in (segment.keys, segment.values))
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask=mask, sinks=sinks
        )

    def attend_whole(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        lengths: Sequence[int],
        scale: float,
        *,
        causal: bool = False,
        reach: int | None = None,
    ) -> mx.array:
        """Attention within each of several whole sequences, which have no cache.

        The arrays and the result are [rows, heads, size], with one sequence's rows after another's.
        A row sees the keys of its sequence that are at most `reach` positions away.
        """
        return whole_attention.reference(queries, keys, values, lengths, scale, causal, reach)

    def write_rows(
        self,
        rows: mx.array,
        buffers: Sequence[mx.array],
        starts: Sequence[int],
        counts: Sequence[int],
    ) -> None:
        """Deal out `rows`, laid out as queries are, by assigning into each cache buffer."""
        parts = split_rows(rows, counts)
        for buffer, start, count, own in zip(buffers, starts, counts, parts, strict=True):
            buffer[..., start : start + count, :] = own

    def gated_delta(
        self, weights: DeltaWeights, projected: mx.array, history: mx.array, state: mx.array
    ) -> DeltaResult:
        """A gated-delta layer between its projections, for sequences with equally many rows.

        `projected` is [sequences, rows, width], with the queries, keys, values, z, b and a side
        by side. `history` is the convolution's earlier inputs, [sequences, taps - 1, channels],
        and `state` is float32 [sequences, heads, value size, key size]. Returns the input of the
        output projection, and the history and the state after the last row, in new buffers.
        """
        return gated_delta.reference(weights, projected, history, state)

    def pack(
        self, keys: mx.array, values: mx.array, first: int, count: int
    ) -> tuple[mx.array, mx.array]:
        """Copy `count` rows from row `first` on, wrapping at the end, into compact buffers."""

        def rows(buffer: mx.array) -> mx.array:
            head = buffer[..., first : first + count, :]
            wrapped = buffer[..., : count - head.shape[2], :]
            # A slice would keep the whole buffer alive; concatenate always makes a new one.
            return mx.concatenate([head, wrapped], axis=2)

        return rows(keys), rows(values)

    def restore(
        self, keys: mx.array, values: mx.array, capacity: int, count: int | None = None
    ) -> tuple[mx.array, mx.array]:
        """Copy all rows, or the first `count`, to the start of zeroed buffers of `capacity`."""
        keys, values = keys[..., :count, :], values[..., :count, :]
        padding = [(0, 0), (0, 0), (0, capacity - keys.shape[2]), (0, 0)]
        return mx.pad(keys, padding), mx.pad(values, padding)

    def pack_8bit(
        self, keys: mx.array, values: mx.array, first: int, count: int
    ) -> tuple[Rows8, Rows8]:
        """`pack` for floating-point rows, rounded to 8 bits."""
        keys, values = self.pack(keys, values, first, count)
        return quantize(keys), quantize(values)

    def restore_8bit(
        self, keys: Rows8, values: Rows8, capacity: int, dtype: mx.Dtype
    ) -> tuple[mx.array, mx.array]:
        """`restore` from the form that `pack_8bit` makes."""
        return self.restore(dequantize(keys, dtype), dequantize(values, dtype), capacity)

    def sample(self, logits: mx.array, draws: Sequence[Draw]) -> mx.array:
        """One uint32 token for each row of [rows, vocabulary] logits."""
        return reference_sampling.sample(logits, draws)

    def add_norm(self, norm: Norm) -> AddNorm:
        """From a residual stream and a term, to their sum and the norm of that sum."""
        rms_norm = self.rms_norm(norm)

        def run(x: mx.array, y: mx.array) -> tuple[mx.array, mx.array]:
            total = x + y
            return total, rms_norm(total)

        return run

    def attention_prologue(self, heads: Heads) -> Prologue:
        """From [batch, tokens, width] to rotated queries and keys, [batch, heads, tokens, size].

        Gated heads add the sigmoids of their gates, [batch, tokens, heads * size].
        """
        norms = [self.rms_norm(own) if own else None for own in (heads.query_norm, heads.key_norm)]
        first_key = heads.queries * heads.size * (1 + heads.gated)

        def run(projected: mx.array, offset: Offset) -> Sequence[mx.array]:
            batch, tokens, _ = projected.shape
            queries = projected[:, :, :first_key].reshape(batch, tokens, heads.queries, -1)
            keys = projected[:, :, first_key : first_key + heads.keys * heads.size]
            gates = []
            if heads.gated:
                queries, gate = mx.split(queries, 2, -1)
                gates = [mx.sigmoid(gate).reshape(batch, tokens, -1)]
            pairs = zip((queries, keys.reshape(batch, tokens, heads.keys, -1)), norms, strict=True)
            normed = (norm(x) if norm else x for x, norm in pairs)
            return [*(heads.rope(x.swapaxes(1, 2), offset) for x in normed), *gates]

        return run

    def linear(self, matrix: Matrix) -> Layer:
        def run(x: mx.array) -> mx.array:
            if packed := matrix.quantization:
                y = mx.quantized_matmul(
                    x,
                    matrix.weight,
                    packed.scales,
                    packed.biases,
                    group_size=packed.group_size,
                    bits=packed.bits,
                )
            else:
                y = x @ matrix.weight.T
            return y if matrix.bias is None else y + matrix.bias

        return run

    def embedding(self, matrix: Matrix) -> Layer:
        def run(tokens: mx.array) -> mx.array:
            if packed := matrix.quantization:
                return mx.dequantize(
                    matrix.weight[tokens],
                    packed.scales[tokens],
                    packed.biases[tokens],
                    group_size=packed.group_size,
                    bits=packed.bits,
                )
            return matrix.weight[tokens]

        return run

    def rms_norm(self, norm: Norm) -> Layer:
        return lambda x: mx.fast.rms_norm(x, norm.weight, norm.eps)

    def layer_norm(self, norm: LayerNorm) -> Layer:
        return lambda x: mx.fast.layer_norm(x, norm.weight, norm.bias, norm.eps)

    def rope(self, rotation: Rotation) -> Rope:
        """Rotates [batch, ..., tokens, size]."""
        return lambda x, offset: mx.fast.rope(
            x,
            2 * rotation.periods.size,
            traditional=rotation.interleaved,
            base=None,
            scale=rotation.scale,
            offset=offset,
            freqs=rotation.periods,
        )

    def feed_forward(self, weights: FeedForward) -> Layer:
        up, down = self.linear(weights.up), self.linear(weights.down)
        gate = self.linear(weights.gate) if weights.gate else None
        activate = _ACTIVATIONS[weights.activation]
        return lambda x: down(activate(gate(x)) * up(x) if gate else activate(up(x)))

    def block_start(self, block: Block) -> BlockStart:
        """From [batch, tokens, width] to queries, keys and values, [batch, heads, tokens, size]."""
        norm, rope = self.rms_norm(block.attention_norm), self.rope(block.rotation)
        query, key, value = map(self.linear, (block.query, block.key, block.value))
        query_norm = self.rms_norm(block.query_norm) if block.query_norm else None
        key_norm = self.rms_norm(block.key_norm) if block.key_norm else None

        def heads(x: mx.array, head_norm: Layer | None = None) -> mx.array:
            x = mx.unflatten(x, -1, (-1, block.head_size))
            return (head_norm(x) if head_norm else x).swapaxes(1, 2)

        def run(x: mx.array, offset: Offset) -> Sequence[mx.array]:
            x = norm(x)
            queries, keys = heads(query(x), query_norm), heads(key(x), key_norm)
            return rope(queries, offset), rope(keys, offset), heads(value(x))

        return run

    def block_end(self, block: Block) -> BlockEnd:
        """From the block's input and its attention, [batch, heads, tokens, size], to its output."""
        output, norm = self.linear(block.output), self.rms_norm(block.feed_forward_norm)
        feed_forward = self.feed_forward(block.feed_forward)

        def run(x: mx.array, attended: mx.array) -> mx.array:
            x = x + output(attended.swapaxes(1, 2).flatten(2))
            return x + feed_forward(norm(x))

        return run
