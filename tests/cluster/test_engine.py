"""The engine on several ranks, against cold runs of the whole model. See workout.py."""

import json
import re

import pytest
from mlx_lm.utils import get_total_parameters

from ds4.model.loading import weight_bytes
from tests.cluster.ranks import by_hand, program
from tests.support.driving import text
from tests.support.reference import load_model

MB = 1 << 20
HYBRID = {"linear_num_key_heads": 2, "num_hidden_layers": 2}
ODD = {"num_attention_heads": 3, "num_key_value_heads": 3}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
"""MLX copies a slice out of its parent only if that frees more than a few kilobytes."""

# Architecture, config, and how to run it.
WORKING = {
    "qwen3 tensor": ("qwen3", None, {"way": "auto", "kernels": "auto", "overlap": True}),
    "qwen3_5 tensor": ("qwen3_5", HYBRID, {"way": "tensor", "bits": 4}),
    # Rank 0 gets the attention layer, and only rank 1 has recurrent state.
    "qwen3_5 pipeline": ("qwen3_5", HYBRID, {"way": "pipeline", "overlap": True}),
    "deepseek_v3 tensor": ("deepseek_v3", None, {"way": "tensor"}),
    "deepseek_v4 tensor": ("deepseek_v4", None, {"way": "tensor"}),
    "deepseek_v4 pipeline": ("deepseek_v4", None, {"way": "pipeline", "kernels": "auto"}),
    "odd heads fall back": ("qwen3_moe", ODD, {"way": "auto"}),
}
OTHERS = {
    "kv bits": ("qwen3_moe", ODD, {"way": "pipeline", "kv_bits": 8, "briefly": True}),
    "wide": ("llama", WIDE, {"way": "tensor", "briefly": True}),
    "neither": ("gemma3_text", None, {"way": "auto"}),
    "odd heads": ("qwen3", ODD, {"way": "tensor"}),
}
CASES = WORKING | OTHERS | {"three": ("deepseek_v4", None, {"way": "pipeline", "briefly": True})}


@pytest.fixture(scope="module")
def folder_of(tiny_model):
    def folder(name):
        architecture, config, options = CASES[name]
        return tiny_model(architecture, script=None, config=config, bits=options.get("bits")).path

    return folder


def run_cases(names, folder_of, scratch, size):
    cases = {name: CASES[name][2] | {"model": str(folder_of(name))} for name in names}
    with by_hand(scratch, *program("tests.cluster.workout"), json.dumps(cases), size=size) as ranks:
        ranks[0].wait()
        done = dict(map(json.loads, re.findall(r"^CASE (.*)$", ranks[0].output, re.MULTILINE)))
        outputs = "\n".join(rank.output for rank in ranks)

    def facts(name):
        assert name in done, outputs
        return done[name]

    return facts


@pytest.fixture(scope="module")
def facts(folder_of, tmp_path_factory):
    return run_cases(WORKING | OTHERS, folder_of, tmp_path_factory.mktemp("ranks"), size=2)


@pytest.mark.parametrize("name", WORKING)
def test_two_ranks_match_the_whole_model(facts, folder_of, name):
    own, (whole, _) = facts(name), load_model(folder_of(name))
    assert own.get("packing") in ("ROUTED", "SPLIT"), own
    (follower,) = own["followers"]
    assert follower["left"] == 0, "the follower kept what rank 0 had freed"
    assert own["parameters"] == get_total_parameters(whole)
    assert own["weight_bytes"] < 0.85 * weight_bytes(whole)
    assert own["budget"] <= 301 * MB, "rank 1 has only 300 MB"


def test_three_stages_match_the_whole_model(folder_of, tmp_path, drive):
    own = run_cases(["three"], folder_of, tmp_path, size=3)("three")
    assert own["ids"] == drive("deepseek_v4").run(text(40), 4).ids
    assert [follower["left"] for follower in own["followers"]] == [0, 0]


def test_a_rank_holds_only_its_slices(facts, folder_of, drive):
    own, (whole, _) = facts("wide"), load_model(folder_of("wide"))
    assert own["followers"][0]["held"] < 1.01 * own["weight_bytes"] < 0.6 * weight_bytes(whole)
    assert own["ids"] == drive("llama", WIDE).run(text(40), 4).ids


def test_a_pipeline_takes_quantized_caches(facts, drive):
    alone = drive("qwen3_moe", ODD, kv_bits=8).run(text(40), 4)
    assert facts("kv bits")["ids"] == alone.ids


def test_a_model_that_cannot_be_split_is_refused(facts):
    assert facts("neither")["refused"] == (
        "tiny-gemma3_text cannot be split among 2 ranks by tensor, as its architecture has no "
        "tensor parallelism, nor by pipeline, as its architecture has no pipeline"
    )
    assert "by tensor, as its heads do not divide (n_heads is 3)" in facts("odd heads")["refused"]
