"""Scores the continuations that lm-eval asked about with stock mlx-lm."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import load

# For each token, in nats. The reference is computed in float32, so a model that is served in 16
# bits differs from it by that format's rounding.
_TOLERANCE_32_BIT, _TOLERANCE_16_BIT = 0.001, 0.1


def matches_mlx_lm(folder: Path, scored: list[dict[str, Any]]) -> bool:
    """Prints each sum of log-probabilities beside mlx-lm's, and says whether all agree."""
    model = load(str(folder))[0]
    types = {array.dtype for _, array in tree_flatten(model.parameters())}
    tolerance = _TOLERANCE_16_BIT if types & {mx.bfloat16, mx.float16} else _TOLERANCE_32_BIT
    model.set_dtype(mx.float32)
    gaps = []
    for each in scored:
        tokens, count = mx.array(each["context"] + each["continuation"]), len(each["continuation"])
        logits = model(tokens[None, :-1])[0, -count:]
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        expected = logprobs[mx.arange(count), tokens[-count:]].sum().item()
        gaps.append(abs(each["logprob"] - expected) / count)
        print(f"  {count:3} tokens: ds4 {each['logprob']:10.4f}, mlx-lm {expected:10.4f}")
    print(f"  largest difference for a token: {max(gaps):.6f} (at most {tolerance})")
    return max(gaps) <= tolerance
