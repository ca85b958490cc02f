"""Shows the ops every shape that this model will give them, so that they can check kernels."""

from ds4.kernels.reference_sampling import Draw
from ds4.model.forward.runner import Runner
from ds4.model.forward.span import Span


def warmup(runner: Runner) -> None:
    """A packed step with marks, a draw, and a copy of a checkpoint."""
    caches = runner.new_cache(), runner.new_cache()
    logits = runner.forward([Span(cache, (1, 2), stops=(2,)) for cache in caches]).logits
    assert logits is not None
    runner.ops.sample(logits, [Draw(0, 1.0)] * len(caches))
    caches[0].fork(caches[0].mark())
