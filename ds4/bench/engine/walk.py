"""Walks one token sequence through the model, timing prefill and decode at each frontier."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import mlx.core as mx

from ds4.bench.engine.sweep import Frontier
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span
from ds4.model.state.cache import SequenceCache

_WARM_UP_TOKENS = 8


def walk(
    runner: Runner, tokens: Sequence[int], frontiers: Iterable[int], gen_tokens: int, chunk: int
) -> Iterator[Frontier]:
    # The first pass of each shape compiles kernels, which is no part of a rate.
    cache = runner.new_cache()
    _decode(runner, cache, _prefill(runner, cache, tokens[:_WARM_UP_TOKENS], chunk), 2)

    cache = runner.new_cache()
    for frontier in frontiers:
        added = tokens[cache.length : frontier]
        started = time.perf_counter()
        first = _prefill(runner, cache, added, chunk)
        prefill_seconds = time.perf_counter() - started

        mark = cache.mark()
        mx.eval(mark.arrays())
        size = runner.footprint.row_bytes(frontier) + mark.nbytes

        started = time.perf_counter()
        generated = _decode(runner, cache, first, gen_tokens)
        gen_seconds = time.perf_counter() - started

        cache.rewind(mark)
        mx.eval(cache.arrays())
        yield Frontier(
            ctx_tokens=frontier,
            prefill_tokens=len(added),
            prefill_seconds=prefill_seconds,
            generated=generated,
            gen_seconds=gen_seconds,
            kvcache_bytes=size,
        )


def _prefill(runner: Runner, cache: SequenceCache, tokens: Sequence[int], chunk: int) -> mx.array:
    """Returns the greedy token that follows."""
    *body, last = (tokens[start : start + chunk] for start in range(0, len(tokens), chunk))
    for part in body:
        mx.eval(runner.forward([Span(cache, part, logits=0)]).state)
    token = _advance(runner, Span(cache, last))
    mx.eval(token, cache.arrays())
    return token


def _decode(runner: Runner, cache: SequenceCache, token: mx.array, count: int) -> list[int]:
    """Runs `count` steps. As in the engine, each is queued before the one before it is read."""
    generated: list[int] = []
    for _ in range(count):
        following = _advance(runner, Span(cache, token))
        generated.append(cast(int, token.item()))
        token = following
    mx.eval(token, cache.arrays())
    return generated


def _advance(runner: Runner, span: Span) -> mx.array:
    logits = runner.forward([span]).logits
    assert logits is not None
    token = mx.argmax(logits, axis=-1)
    # Naming a KV buffer here would hold it until the step ends, and the next step would copy it.
    mx.async_eval(token)
    return token
