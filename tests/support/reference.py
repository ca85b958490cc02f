"""What stock mlx-lm computes: the truth that caches, batches and kernels are held to.

expected = cold_logprobs(model.path, prompt_ids, reply_ids)
assert [token.logprob for token in reply] == pytest.approx(expected, abs=1e-3)
"""

from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm import utils

from ds4.model.architectures.classes import model_classes


def load_model(folder: Path):
    """mlx-lm's own, which here also knows the architectures that ds4 adds."""
    return utils.load_model(folder, get_model_classes=model_classes)


def cold_distributions(folder: Path, tokens: Sequence[int]) -> np.ndarray:
    """Row i holds the log-probability of every token after `tokens[: i + 1]`. Uses no cache."""
    module, _ = load_model(Path(folder))
    logits = module(mx.array([list(tokens)]))[0].astype(mx.float32)
    return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def cold_logprobs(folder: Path, prompt: Sequence[int], reply: Sequence[int]) -> list[float]:
    """The log-probability of each token of `reply`."""
    rows = cold_distributions(folder, [*prompt, *reply[:-1]])[len(prompt) - 1 :]
    return [float(rows[position, token]) for position, token in enumerate(reply)]
