"""What MLX has laid out and not yet run."""

import io
import re
from collections import Counter

import mlx.core as mx

from ds4.model.forward.span import Span


def lazy_ops(*arrays) -> Counter:
    """Counts, by name, the ops that evaluating the arrays would run."""
    drawing = io.StringIO()
    mx.export_to_dot(drawing, *arrays)
    return Counter(re.findall(r'\[label ="([^"]+)", shape', drawing.getvalue()))


def piles_up(runner, streams: int) -> bool:
    """Whether lazy ops gather in the caches when decode steps evaluate only their logits."""
    caches, waiting = [runner.new_cache() for _ in range(streams)], []
    for _ in range(3):
        # Every tiny model's compression stride divides 12.
        for _ in range(12):
            mx.eval(runner.forward([Span(cache, [5]) for cache in caches]).logits)
        waiting.append(lazy_ops([cache.arrays() for cache in caches]).total())
    return waiting[2] > waiting[1]
