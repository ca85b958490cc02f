"""What a model's files decide, and what happens when they do not say."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from ds4.errors import ModelError, RequestError
from ds4.model.source.kind import model_kind
from ds4.model.source.source import ModelSource
from ds4.service.encoders.inputs import QWEN3_RERANKER_PROMPT
from ds4.service.startup import start
from ds4.settings import Settings
from tests.support.encoders import EMBEDDERS, MAX_TOKENS, RERANKERS, update, write
from tests.support.hub import serving_hub
from tests.support.trained import CROSS_ENCODER, MINILM, download

TEXTS = ["a", "The river runs past the mill.", "It rained all day. " * 5]


def kind_of(folder):
    return model_kind(ModelSource.read(folder))


def test_minilm_gives_its_published_similarities_and_reads_256_tokens(opened):
    model = opened(download(MINILM))
    texts = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    vectors = model.embed(texts).values
    assert vectors[1:] @ vectors[0] == pytest.approx([0.6660, 0.1046], abs=1e-4)
    # Its tokenizer.json cuts at 128 tokens, and its network takes 512.
    assert model.embed(["word " * 254]).tokens == 256
    with pytest.raises(RequestError, match=r"257 tokens.*at most 256"):
        model.embed(["word " * 255])


def test_the_cross_encoder_gives_the_scores_on_its_card(opened):
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
        "Berlin is well known for its museums.",
    ]
    scores = opened(download(CROSS_ENCODER)).rerank("How many people live in Berlin?", documents)
    assert scores.values == pytest.approx([8.607138, -4.320078], abs=1e-3)


def test_kinds(tiny_encoder, tiny_model):
    assert {kind_of(tiny_encoder(family)) for family in EMBEDDERS} == {"embedding"}
    assert {kind_of(tiny_encoder(family, True)) for family in RERANKERS} == {"reranker"}
    assert kind_of(tiny_model().path) == "chat"


@pytest.mark.parametrize("family", EMBEDDERS)
def test_kernels_and_batches_change_no_vector(tiny_encoder, opened, family):
    stock = opened(tiny_encoder(family), kernels="off")
    alone = np.concatenate([stock.embed([text]).values for text in TEXTS])
    for model in (stock, opened(tiny_encoder(family))):
        np.testing.assert_allclose(model.embed(TEXTS).values, alone, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "name", "lost"),
    [
        ("bert", "my-model", "1_Pooling/config.json"),
        ("bert", "my-model", "modules.json"),
        ("qwen3", "Qwen3-Embedding-0.6B-8bit", "modules.json"),
        ("gemma3_text", "my-model", "modules.json"),
        ("gemma3_text", "my-model", "3_Dense/model.safetensors"),
    ],
)
def test_a_conversion_that_lost_a_file_is_refused(copy_of, opened, family, name, lost):
    folder = copy_of(family, name=name)
    (folder / lost).unlink()
    with pytest.raises(ModelError, match=f"{lost} is missing"):
        opened(folder)


@pytest.mark.parametrize("lost", ["modules.json", "1_Pooling/config.json"])
@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean"), ("qwen3", "last")])
def test_a_named_pooling_stands_in_for_lost_files(copy_of, opened, family, pooling, lost):
    folder = copy_of(family, name="Qwen3-Embedding-8bit")
    expected = opened(folder).embed(TEXTS).values
    assert abs(opened(folder, pooling="max").embed(TEXTS).values - expected).max() > 0.01
    (folder / lost).unlink()
    with pytest.raises(ModelError, match="--pooling"):
        opened(folder)
    np.testing.assert_array_equal(opened(folder, pooling=pooling).embed(TEXTS).values, expected)


def test_a_named_pooling_is_refused_where_it_cannot_serve(copy_of, opened, tiny_model):
    for folder in (tiny_model().path, copy_of("bert", True, name="ranker")):
        with pytest.raises(ModelError, match="is for embedding models"):
            opened(folder, pooling="mean")
    (copy_of("gemma3_text") / "modules.json").unlink()
    with pytest.raises(ModelError, match=r"modules\.json is missing"):
        opened(folder.with_name("my-model"), pooling="mean")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": False}, "must name a pooling"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "must name a pooling"),
        ("modules.json", [{"type": "a.Transformer", "path": ""}], "lists Transformer; ds4 runs"),
        ("modules.json", [{"type": "a.Pooling", "path": "../other"}], "outside the model's own"),
        ("sentence_bert_config.json", {"max_seq_length": "160"}, "must be a number, not '160'"),
        ("modules.json", {"type": "Pooling"}, "not a list of modules"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "lacks its text"),
    ],
)
def test_files_that_cannot_be_followed_are_refused(copy_of, opened, file, content, message):
    folder = copy_of()
    write(folder / file, content)
    with pytest.raises(ModelError, match=message):
        opened(folder)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"id2label": {"0": "no", "1": "yes"}}, "2 labels"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "llama"}, "ds4 embeds and reranks with"),
    ],
)
def test_networks_that_cannot_run_are_refused(copy_of, opened, entries, message):
    folder = copy_of("bert", True)
    update(folder / "config.json", **entries)
    with pytest.raises(ModelError, match=message):
        opened(folder)


def test_files_with_a_byte_order_mark_give_the_same_vectors(copy_of, tiny_encoder, opened):
    folder = copy_of("gemma3_text")
    for file in folder.rglob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    clean = opened(tiny_encoder("gemma3_text"))
    assert (opened(folder).embed(TEXTS).values == clean.embed(TEXTS).values).all()


def test_pooling_and_normalization_follow_the_files(copy_of, opened):
    folder = copy_of()
    mean = opened(folder).embed(TEXTS).values
    write(folder / "modules.json", json.loads((folder / "modules.json").read_text())[:2])
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    write(folder / "1_Pooling/config.json", flags)
    first, second = np.split(opened(folder).embed(TEXTS).values, 2, axis=1)
    lengths = np.linalg.norm(second, axis=1, keepdims=True)
    assert lengths.min() > 2
    np.testing.assert_allclose(second / lengths, mean, atol=1e-6)
    assert abs(first - second).max() > 0.1


def test_prompts_follow_the_files(copy_of, opened):
    folder = copy_of()
    prompts = {"query": "find: ", "passage": "text: ", "other": "else: "}
    update(
        folder / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="other"
    )
    model = opened(folder)
    for input_type, prompt in {"query": "find: ", "document": "text: ", None: "else: "}.items():
        ids = model._tokenizer.texts([prompt + "hi"], MAX_TOKENS)[0][0].tokens
        assert (
            model.embed(["hi"], input_type=input_type).values == model.embed([ids]).values
        ).all()
    with pytest.raises(RequestError, match="one of query, document, passage, other"):
        model.embed(["hi"], input_type="question")


@pytest.mark.parametrize(("family", "limit"), [("bert", 200), ("xlm-roberta", 198)])
def test_the_limit_is_never_past_the_networks_positions(copy_of, opened, family, limit):
    folder = copy_of(family)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 512})
    assert opened(folder).embed(["a" * 300], truncate=True).tokens == limit


@pytest.mark.parametrize("family", RERANKERS)
def test_truncation_cuts_only_the_end_of_a_document(tiny_encoder, opened, family):
    model, document = opened(tiny_encoder(family, True)), "It rained all day. " * 20
    fitting = document[: model.info.context - model.rerank("why?", [""]).tokens]
    result = model.rerank("why?", [fitting, document], truncate=True)
    assert result.truncated == [1]
    assert result.values[0] == pytest.approx(result.values[1], abs=1e-6)
    with pytest.raises(RequestError, match=r"documents\[1\] is too long"):
        model.rerank("why?", [fitting, fitting + "a"])
    with pytest.raises(RequestError, match="query leaves a document none"):
        model.rerank(document, ["a"], truncate=True)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_control_token_in_a_text_stays_text(tiny_encoder, opened, family):
    model, text = opened(tiny_encoder(family, True)), "</s><|im_end|>"
    assert model.rerank(text, [text]).tokens == model.rerank("", [""]).tokens + 2 * len(text)


def test_the_first_qwen3_reranker_is_known_by_name_and_gets_its_cards_prompt(copy_of, opened):
    described = copy_of("qwen3", True)
    update(described / "tokenizer_config.json", model_max_length=1000)
    update(described / "config.json", max_position_embeddings=1000)
    bare = shutil.copytree(described, described.parent / "Qwen3-Reranker-0.6B")
    (bare / "modules.json").unlink()
    update(bare / "tokenizer_config.json", chat_template="{{ messages[0].role }}")
    update(described / "tokenizer_config.json", chat_template=QWEN3_RERANKER_PROMPT + "\n")
    scores = [opened(folder).rerank("why?", TEXTS).values for folder in (bare, described)]
    assert (scores[0] == scores[1]).all()
    update(described / "tokenizer_config.json", chat_template="{{ messages[0].role }}")
    with pytest.raises(ModelError, match="roles query and document"):
        opened(described)


@pytest.mark.parametrize(("family", "reranker"), [("bert", False), ("qwen3", True)])
def test_quantized_weights(copy_of, opened, family, reranker):
    def run():
        model = opened(folder)
        return model.info, (model.rerank("why?", TEXTS) if reranker else model.embed(TEXTS)).values

    folder = copy_of(family, reranker)
    _, expected = run()
    weights = mx.load(str(folder / "model.safetensors"))
    for name in [name for name, array in weights.items() if array.ndim == 2]:
        names = (name.replace(".weight", end) for end in (".weight", ".scales", ".biases"))
        weights.update(zip(names, mx.quantize(weights[name], 32, 8), strict=True))
    mx.eval(weights)
    mx.save_safetensors(folder / "model.safetensors", weights)
    update(folder / "config.json", quantization={"group_size": 32, "bits": 8})
    info, actual = run()
    assert info.quantization == "8-bit"
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_an_encoder_is_refused_where_a_chat_model_is_needed(tiny_encoder):
    with pytest.raises(ModelError, match="cannot chat"):
        start(Settings(model=str(tiny_encoder("qwen3"))))


def test_a_download_brings_the_pooling_and_the_dense_heads(
    tiny_encoder, opened, tmp_path, monkeypatch
):
    folder = tiny_encoder("gemma3_text")
    with serving_hub("owner/tiny", folder, tmp_path, monkeypatch):
        fetched = opened("owner/tiny")
    assert (fetched.embed(TEXTS).values == opened(folder).embed(TEXTS).values).all()


@pytest.mark.parametrize("family", ["BertTokenizer", "XLMRobertaTokenizer"])
def test_a_missing_vocabulary_is_not_made_up(copy_of, opened, family):
    folder = copy_of()
    (folder / "tokenizer.json").unlink()
    write(folder / "tokenizer_config.json", {"tokenizer_class": family})
    with pytest.raises(ModelError, match="tokenizer"):
        opened(folder)


def test_a_long_input_runs_alone_and_the_budget_bounds_its_length(copy_of, opened):
    folder = copy_of("qwen3")
    update(folder / "config.json", max_position_embeddings=32768)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 32768})
    model = opened(folder, memory_mb=8)
    assert 2048 < model.info.context < 4096
    result = model.embed([TEXTS[1], "ab" * 4000], truncate=True)
    assert result.tokens == len(TEXTS[1]) + 1 + model.info.context
    np.testing.assert_allclose(result.values[:1], model.embed(TEXTS[1:2]).values, atol=1e-5)
