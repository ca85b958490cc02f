"""The DFlash drafters against z-lab's own package."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from ds4.kernels.reference_sampling import Draw
from ds4.model.forward.span import Span
from ds4.speculate.drafter import Context
from tests.support.driving import text
from tests.support.heads import DFLASH_2, build_dflash, load_head, save_head
from tests.support.oracles import require_oracle

pytestmark = pytest.mark.oracle

PROMPT = text(21)
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
SCALED = {"input_embedding_scale": 2.0, "output_multiplier": 0.5, "final_logit_softcapping": 3.0}

CASES = {
    "plain": ("qwen3", {}),
    "recurrent target": ("qwen3_5", {"own": {"target_layer_ids": [2, 1], "block_size": 9}}),
    "scaled embedding": ("gemma4_text", {"own": SCALED}),
    "sliding": ("qwen3", SLIDING),
    "window within the block": ("qwen3", SLIDING | {"sliding_window": 3}),
    "sliding both ways": ("qwen3", SLIDING | {"is_causal": False}),
    "causal": ("qwen3", {"is_causal": True}),
    "yarn": ("qwen3", {"rope_parameters": YARN}),
    "version 2": ("qwen3", SLIDING | {"own": DFLASH_2}),
    "4-bit": ("qwen3", {"bits": 4}),
    "version 2, 8-bit": ("qwen3", {"own": DFLASH_2, "bits": 8}),
}


@pytest.fixture
def zlab(monkeypatch):
    module = require_oracle("dflash.model_mlx")
    monkeypatch.setattr(module, "snapshot_download", lambda folder, **_: folder)
    return module


@pytest.mark.parametrize(("architecture", "options"), CASES.values(), ids=CASES)
def test_a_block(zlab, tiny_model, tmp_path, architecture, options):
    target = tiny_model(architecture, script=None)
    config = {name: value for name, value in options.items() if name != "bits"}
    folder = build_dflash(tmp_path / "head", target, scripted=False, **config)
    theirs = zlab.load_draft(str(folder))
    if "bits" in options:
        quantization = {"group_size": 32, "bits": options["bits"]}
        nn.quantize(theirs, **quantization)
        config = json.loads((folder / "config.json").read_text()) | {"quantization": quantization}
        weights = dict(tree_flatten(theirs.parameters()))
        folder = save_head(tmp_path / "quantized", config, weights, "mlx")

    model, _ = load_model(target.path)
    zlab._patch_model(model, theirs.config.target_layer_ids)
    model(mx.array([PROMPT[:-1]]))
    context = mx.concatenate(model._hidden_states, axis=-1)
    depth = theirs.config.block_size - 1
    block = mx.array([[PROMPT[-1]] + [theirs.config.mask_token_id] * depth])
    expected = theirs.bind(model)(block, context, theirs.make_cache(), logits_start=1)[0]
    chain = mx.argmax(expected, axis=-1)
    if hasattr(theirs, "propose"):
        unselected = chain.tolist()
        chain = theirs.propose(block, context, theirs.make_cache(), 0, logits_start=1)[0][0]
        assert chain.tolist() != unselected

    runner, drafter = load_head(target.path, folder)
    cache = runner.new_cache()
    for chunk in (PROMPT[:13], PROMPT[13:14], PROMPT[14:-1]):
        runner.forward([Span(cache, chunk)])
    _, logits = runner.head.denoise(cache.head_layers, PROMPT[-1], drafter.depth)
    np.testing.assert_allclose(np.array(logits), np.array(expected), atol=2e-3)
    greedy = Context(PROMPT, cache, lambda position: Draw(0, 0.0), 0)
    assert drafter.begin()(greedy, drafter.depth).tokens == chain.tolist()
