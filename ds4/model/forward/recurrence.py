"""Runs the part of a recurrent layer that carries state, for every span of a pass.

The spans that decode one token run as one call, on their stack. Each other span runs by itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import mlx.core as mx

from ds4.kernels.layers import Offset
from ds4.model.forward.span import LONGEST_PACKED, Span
from ds4.model.forward.views import Batch
from ds4.model.state.layer_state import State
from ds4.model.state.stack import LayerState, compacted, regroup

Core = Callable[[Sequence[mx.array], LayerState, Offset], tuple[mx.array, LayerState]]
"""Takes inputs of [sequences, rows, ...], the state before them and the first row's position.

Returns the output and the state after the last row. It leaves its arguments unchanged, and may be
called again after the pass.
"""


@dataclass(frozen=True, slots=True)
class Replay:
    """A layer's state at each stop of a span, computed from the state before it when asked for."""

    core: Core
    inputs: Sequence[mx.array]
    before: LayerState
    position: int
    stops: Sequence[int]

    def __getitem__(self, index: int) -> State:
        rows = [array[:, : self.stops[index]] for array in self.inputs]
        return tuple(compacted(self.core(rows, self.before, self.position)[1]))


class Recurrence:
    """Making one moves the spans' recurrent state into or out of a stack, as the pass needs."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        pairs = list(zip(batch.spans, batch.bounds, strict=True))
        # A sequence's first token runs by itself, as there is no state to stack yet.
        stacked = [(span, rows) for span, rows in pairs if len(span) == 1 and span.cache.length]
        stacked = stacked if len(stacked) > 1 else []
        starts = {start for _, (start, _) in stacked}
        alone = [(span, rows) for span, rows in pairs if rows[0] not in starts]
        self._alone = [span for span, _ in alone]
        self._stack = regroup(
            [span.cache.recurrent for span, _ in stacked],
            [span.cache.recurrent for span in self._alone],
        )
        stacked.sort(key=lambda pair: pair[0].cache.recurrent.row)
        self._positions = mx.array([span.cache.length for span, _ in stacked])

        order = [row for _, rows in stacked + alone for row in range(*rows)]
        self._order = self._inverse = None
        if order != sorted(order):
            self._order = mx.array(order)
            self._inverse = mx.array(sorted(range(len(order)), key=order.__getitem__))

    def run(self, cache: Any, core: Core, inputs: Sequence[mx.array]) -> mx.array:
        """Advances one layer of every span. `cache` is that layer's cache in the first span.

        The inputs and the result are in the layout of the pass.
        """
        layer = self.batch.spans[0].cache.recurrent.layer_of(cache)
        if not self.batch.packed:
            return self._run_alone(self._alone[0], layer, core, inputs)
        if self._order is not None:
            inputs = [array[self._order] for array in inputs]
        outputs, start = [], 0
        if (stack := self._stack) is not None:
            own = [array[: stack.size] for array in inputs] if self._alone else inputs
            output, stack.layers[layer] = core(own, stack.layers[layer], self._positions)
            outputs, start = [output], stack.size
        for span in self._alone:
            own = [array[start : start + len(span)].swapaxes(0, 1) for array in inputs]
            outputs.append(self._run_alone(span, layer, core, own).swapaxes(0, 1))
            start += len(span)
        output = mx.concatenate(outputs) if len(outputs) > 1 else outputs[0]
        return output if self._inverse is None else output[self._inverse]

    def _run_alone(
        self, span: Span, layer: int, core: Core, inputs: Sequence[mx.array]
    ) -> mx.array:
        cache, position = span.cache.recurrent.caches[layer], span.cache.length
        stops = span.inner_stops
        if not stops or len(span) <= LONGEST_PACKED:
            if stops:
                self.batch.captured[id(cache)] = Replay(core, inputs, cache.cache, position, stops)
            output, cache.cache = core(inputs, cache.cache, position)
            return output
        # Replaying a long span would cost more than to stop at its few marks on the way.
        outputs, states = [], []
        for start, end in pairwise([0, *stops, len(span)]):
            rows = [array[:, start:end] for array in inputs]
            output, cache.cache = core(rows, cache.cache, position + start)
            outputs.append(output)
            states.append(tuple(compacted(cache.cache)))
        self.batch.captured[id(cache)] = states
        return mx.concatenate(outputs, axis=1)
