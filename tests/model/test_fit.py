"""A model that cannot fit is refused with the figures, and 16-bit experts run on a CPU."""

import mlx.core as mx
import numpy as np
import pytest

from ds4.errors import ModelError
from ds4.model import device
from tests.support.driving import text
from tests.support.folders import prepared
from tests.support.reference import cold_distributions


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("qwen3_moe", "float16"), ("gpt_oss", "bfloat16")]
)
def test_16_bit_experts_run_and_stay_16_bit_outside(tiny_model, architecture, dtype):
    narrow = tiny_model(architecture, script=None, dtype=dtype).path
    logits = prepared(narrow).runner.model(mx.array([text(8)]))[0]
    assert logits.dtype == getattr(mx, dtype)
    logits = logits.astype(mx.float32)
    actual = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    expected = cold_distributions(tiny_model(architecture, script=None).path, text(8))
    assert np.abs(actual - expected).mean() < 0.1


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="only a CPU widens experts")
def test_widened_experts_count_before_any_is_read(tiny_model, monkeypatch):
    folder = tiny_model("qwen3_moe", script=None, dtype="float16").path
    needed = prepared(folder).weight_bytes
    assert needed > (folder / "model.safetensors").stat().st_size + 1
    monkeypatch.setattr(mx, "eval", lambda *_: pytest.fail("read"))
    monkeypatch.setattr(device, "usable_memory", lambda: needed - 1)
    with pytest.raises(ModelError, match=r"experts in float32 .* MB of weights"):
        prepared(folder)
