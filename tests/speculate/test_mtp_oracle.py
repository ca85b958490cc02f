"""The MTP head against mlx-vlm, whose converter also writes the folders that are loaded here."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from ds4.model.forward.span import Span
from tests.support.driving import text
from tests.support.heads import MOE, as_original, load_head, mtp_weights, save_head, save_weights
from tests.support.oracles import require_oracle

pytestmark = pytest.mark.oracle

ROPE = {
    "type": "default",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [3, 3, 2],
}
PROMPT, DEPTH = text(21), 4


@pytest.fixture(scope="module")
def vlm():
    return require_oracle("mlx_vlm.speculative.drafters")


def our_logits(model, head):
    runner, _ = load_head(model, head, "draft-mtp")
    cache, rows = runner.new_cache(), []
    for chunk in (PROMPT[:13], PROMPT[13:14], PROMPT[14:-1]):
        runner.forward([Span(cache, chunk)])
    runner.head.draft(cache.head_layers, PROMPT[-1], DEPTH, lambda _, row: record(rows, row))
    return np.stack(rows)


def their_logits(vlm, target, head):
    """From their own target too, so that they decide which hidden state the head reads."""
    drafter, _ = vlm.load_drafter(str(head))
    family = "qwen3_5_moe" if "num_experts" in target.config else "qwen3_5"
    model = require_oracle(f"mlx_vlm.models.{family}").LanguageModel(drafter.config.text_config)
    weights = mx.load(str(target.path / "model.safetensors"))
    model.load_weights([(name.removeprefix("language_model."), w) for name, w in weights.items()])
    model.eval()
    tokens, rows = mx.array([PROMPT[:-1]]), []
    positions = mx.broadcast_to(mx.arange(tokens.size), (3, *tokens.shape))
    hidden = model(tokens, position_ids=positions, return_hidden=True).hidden_states[-1]
    drafter.reset(model)
    drafter.prefill_from_target_hidden(tokens, hidden, PROMPT[-1], lambda row: record(rows, row))
    drafter.draft_block(PROMPT[-1], None, None, DEPTH + 1, lambda row: record(rows, row))
    return np.stack(rows)


def record(rows, logits):
    rows.append(np.array(logits).ravel())
    return mx.argmax(logits, axis=-1)


def original(tiny_model, folder, experts):
    """A target, and a checkpoint in Qwen's layout that holds a head for it."""
    config = {"rope_parameters": ROPE} | (MOE if experts else {})
    target = tiny_model("qwen3_5", script=None, config=config)
    weights = as_original(mtp_weights(target, scripted=False), experts == "fused")
    config = {"model_type": "qwen3_5_moe" if experts else "qwen3_5", "text_config": target.config}
    return target, weights, save_head(folder, config, weights, "pt")


@pytest.mark.parametrize(
    ("experts", "quantization"),
    [
        (None, {}),
        (None, {"q_bits": 4, "q_group_size": 32}),
        (None, {"q_mode": "mxfp4"}),
        ("fused", {}),
        ("fused", {"q_bits": 8, "q_group_size": 32}),
    ],
    ids=["dense", "dense 4-bit", "dense mxfp4", "experts", "experts 8-bit"],
)
def test_a_head_in_its_own_folder(vlm, tiny_model, tmp_path, experts, quantization):
    target, _, source = original(tiny_model, tmp_path / "source", experts)
    splitter = vlm.get_mtp_splitter("qwen3_5")
    head = splitter.split(str(source), str(tmp_path / "head"), **quantization)
    assert ("quantization" in json.loads((head / "config.json").read_text())) == bool(quantization)
    expected = their_logits(vlm, target, head)
    np.testing.assert_allclose(our_logits(target.path, head), expected, atol=2e-3)


@pytest.mark.parametrize("experts", [None, "fused", "one by one"])
def test_a_head_among_its_targets_weights(vlm, tiny_model, tmp_path, experts):
    target, weights, source = original(tiny_model, tmp_path / "source", experts)
    whole = shutil.copytree(target.path, tmp_path / "whole")
    own = mx.load(str(target.path / "model.safetensors"))
    save_weights(whole / "model.safetensors", own | weights, "pt")
    expected = their_logits(vlm, target, source)
    np.testing.assert_allclose(our_logits(whole, None), expected, atol=2e-3)
