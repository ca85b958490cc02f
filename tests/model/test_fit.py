"""A model that cannot fit is refused with the figures, and 16-bit experts run on a CPU."""

import mlx.core as mx
import numpy as np
import pytest

from ds4.errors import ModelError
from ds4.model.loading import load_model
from ds4.model.source.folder import find_model
from tests.support.driving import text
from tests.support.reference import cold_distributions


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("qwen3_moe", "float16"), ("gpt_oss", "bfloat16")]
)
def test_16_bit_experts_run_and_stay_16_bit_outside(tiny_model, architecture, dtype):
    narrow = tiny_model(architecture, script=None, dtype=dtype).path
    logits = load_model(find_model(str(narrow), False), False).module(mx.array([text(8)]))[0]
    assert logits.dtype == getattr(mx, dtype)
    logits = logits.astype(mx.float32)
    actual = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    expected = cold_distributions(tiny_model(architecture, script=None).path, text(8))
    assert np.abs(actual - expected).mean() < 0.1


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="only a CPU widens experts")
def test_widened_experts_count_before_any_is_read(tiny_model, monkeypatch):
    folder = find_model(str(tiny_model("qwen3_moe", script=None, dtype="float16").path), False)
    needed = load_model(folder, False).weight_bytes
    assert needed > folder.weight_bytes + 1
    monkeypatch.setattr(mx, "eval", lambda *_: pytest.fail("read"))
    with pytest.raises(ModelError, match=r"experts in float32 .* MB of weights"):
        load_model(folder, False, memory=needed - 1)
