"""Finds out at load time how a model may be batched, by comparing with mlx-lm's own passes.

A model that mixes tokens anywhere but in its mixers would be silently wrong when packed.
"""

import io
import logging
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from ds4.model.forward.span import Span
from ds4.model.state.cache import SequenceCache
from ds4.model.state.layer_state import Opaque, Recurrent
from ds4.model.state.quantized import finely_quantized

if TYPE_CHECKING:
    from ds4.model.forward.runner import Runner

log = logging.getLogger(__name__)

TOKENS = (11, 23, 37, 41)
_OTHER_TOKENS = (53, 7, 19)
_REJECTED_TOKEN = 29

TOLERANCE = 0.1
"""Of the logits' spread. On SmolLM2, rounding in 16 bits gives 0.03, and missing context 0.8."""

Unread = set[tuple[int, int | None]]
"""Indexes into `SequenceCache.parts` and into that part's arrays. None means all of them."""


class Packing(Enum):
    ROUTED = "packed, with attention per sequence"
    SPLIT = "packed, with each mixer per sequence"
    NONE = "one sequence at a time"


@dataclass(frozen=True)
class StockResult:
    logits: mx.array
    """For every token of both probe texts but their first."""
    unread: Unread


def run_stock(runner: "Runner") -> StockResult:
    rows, unread = [], set()
    for tokens in (TOKENS, _OTHER_TOKENS):
        cache = _new_cache(runner)
        rows.append(runner.model(mx.array([tokens]), cache=cache.layers)[0, 1:])
        mx.eval(rows[-1])
        unread |= unread_arrays(cache)
    return StockResult(mx.concatenate(rows), unread)


def unread_arrays(cache: SequenceCache) -> Unread:
    """The arrays that a pass wrote and its logits did not read, once those are evaluated.

    Such an array would stay lazy and hold every write since. Recurrent state never does, because
    the next pass reads it.
    """
    unread: Unread = set()
    for index, part in enumerate(cache.parts):
        if isinstance(part, Opaque):
            unread.add((index, None))
        elif not isinstance(part, Recurrent):
            unread |= {(index, at) for at, array in enumerate(part.arrays()) if _is_lazy(array)}
    return unread


def choose_packing(runner: "Runner", expected: mx.array) -> float | None:
    """Sets the runner's `packing` and `captures` to the fastest that give the `expected` logits.

    Returns the error of that choice. For a model that cannot be packed it returns the least error
    seen, or None if no packed pass ran at all. Warns if batches will be slower than they could be.
    """
    kinds = {type(part) for part in runner.new_cache().stateful}
    options = [True] if runner.agree(Opaque not in kinds) else []
    if not options or not runner.agree(Recurrent not in kinds):
        options.append(False)
    errors: list[float] = []
    failure = None
    for runner.captures in options:
        for runner.packing in (Packing.ROUTED, Packing.SPLIT):
            error = None
            try:
                error = _packing_error(runner, expected)
            except Exception as cause:
                log.debug("Not %s: %r", runner.packing.value, cause)
                failure = failure or cause
            if runner.agree(error is not None and error < TOLERANCE):
                if errors or runner.captures != options[0]:
                    _warn(runner, errors, failure)
                return error
            errors += [] if error is None else [error]
    runner.packing, runner.captures = Packing.NONE, False
    _warn(runner, errors, failure)
    return min(errors, default=None)


def trees_match(runner: "Runner") -> bool:
    """Whether a tree's rows ignore a branch that is not theirs."""
    root, stray, *rest = TOKENS
    try:
        tree = runner.forward([Span(runner.new_cache(), [root, stray, *rest], 2, (), [0, 0, 2])])
        chain = runner.forward([Span(runner.new_cache(), [root, *rest], 2)])
        assert tree.logits is not None
        assert chain.logits is not None
        return bool(_errors(tree.logits, chain.logits).min() < TOLERANCE)
    except Exception as error:
        log.debug("No draft trees: %r", error)
        return False


def _packing_error(runner: "Runner", expected: mx.array) -> float:
    """Packs two prompts, takes back a draft token if it can, and decodes twice."""
    first, second = _new_cache(runner), _new_cache(runner)
    stops = [2] if runner.captures else []
    prompts = runner.forward(
        [
            Span(first, [*TOKENS[:2], *[_REJECTED_TOKEN] * len(stops)], 1 + len(stops), stops),
            Span(second, _OTHER_TOKENS[:1], 0),
        ]
    )
    for mark in prompts.marks[0]:
        first.rewind(mark)
    steps = [
        runner.forward([Span(first, [token]), Span(second, [other])])
        for token, other in zip(TOKENS[2:], _OTHER_TOKENS[1:], strict=True)
    ]
    assert prompts.logits is not None
    decoded = mx.stack([step.logits for step in steps if step.logits is not None], axis=1)
    actual = mx.concatenate([prompts.logits[:1], decoded.flatten(0, 1)])
    # One row may be off: a near tie in an expert router can fall either way.
    return float(mx.sort(_errors(actual, expected))[-2])


def _warn(runner: "Runner", errors: list[float], failure: Exception | None) -> None:
    cause = f"it raised {failure!r}"
    if errors:
        cause = f"its logits were off by {min(errors):.3g} of their spread (limit {TOLERANCE})"
    effect = runner.packing.value
    if runner.packing is not Packing.NONE and not runner.captures:
        effect += ", and with recurrent layers per sequence"
    log.warning(
        "The model failed a check of batching: %s. Batches run more slowly, %s", cause, effect
    )


def _new_cache(runner: "Runner") -> SequenceCache:
    """Has 8 bits where it is quantized. Rounding flips 4-bit codes, which looks like a fault."""
    return SequenceCache(lambda: finely_quantized(make_prompt_cache(runner.model)), runner.ops)


def _errors(actual: mx.array, expected: mx.array) -> mx.array:
    expected = expected.astype(mx.float32)
    difference = actual - expected
    # In a trained model, rounding mostly shifts all logits alike, which changes no probability.
    difference -= difference.mean(axis=-1, keepdims=True)
    return mx.abs(difference).mean(axis=-1) / expected.std(axis=-1)


def _is_lazy(array: mx.array) -> bool:
    """MLX shows this only in its drawing of a graph, where an evaluated array has no edge."""
    graph = io.StringIO()
    mx.export_to_dot(graph, array)
    return "->" in graph.getvalue()
