"""Encoders against sentence-transformers, which runs transformers' networks on the same folder."""

import numpy as np
import pytest

from tests.support.encoders import EMBEDDERS, RERANKERS, WIDTH, update, write
from tests.support.oracles import require_oracle
from tests.support.trained import CROSS_ENCODER, E5, MINILM, download

pytestmark = pytest.mark.oracle

QUERY = "Where is the river?"
TEXTS = ["A", "The river runs past the mill.", "Café, naïve: 東京!", "It rained all day. " * 7, ""]
TOO_LONG = "The ferry leaves at noon, and returns at dusk. " * 60


@pytest.fixture(scope="module")
def oracle():
    return require_oracle("sentence_transformers")


def assert_matches(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("family", EMBEDDERS)
def test_each_family_embeds(oracle, tiny_encoder, opened, family, kernels):
    folder, texts = tiny_encoder(family), [*TEXTS, TOO_LONG]
    ours, theirs = opened(folder, kernels=kernels), oracle.SentenceTransformer(str(folder))
    assert_matches(ours.embed(texts, truncate=True).values, theirs.encode(texts))
    assert_matches(ours.embed([QUERY], input_type="query").values, theirs.encode_query([QUERY]))


def test_gemma_as_transformers_5_saves_it(oracle, tiny_encoder, opened, tmp_path):
    theirs = oracle.SentenceTransformer(str(tiny_encoder("gemma3_text")))
    theirs.save(str(tmp_path), create_model_card=False)
    assert_matches(opened(tmp_path).embed(TEXTS).values, theirs.encode(TEXTS))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling(oracle, copy_of, opened, include_prompt):
    folder = copy_of()
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    pooling = {
        "embedding_dimension": WIDTH,
        "pooling_mode": modes,
        "include_prompt": include_prompt,
    }
    write(folder / "1_Pooling/config.json", pooling)
    update(folder / "config_sentence_transformers.json", default_prompt_name="document")
    update(folder / "sentence_bert_config.json", do_lower_case=True)
    expected = oracle.SentenceTransformer(str(folder)).encode(TEXTS)
    assert_matches(opened(folder).embed(TEXTS).values, expected)


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("family", RERANKERS)
def test_each_family_reranks(oracle, tiny_encoder, opened, family, kernels):
    folder, texts = tiny_encoder(family, True), [text[:130] for text in TEXTS]
    expected = oracle.CrossEncoder(str(folder)).predict([(QUERY, text) for text in texts])
    assert np.ptp(expected) > 0.005
    assert_matches(opened(folder, kernels=kernels).rerank(QUERY, texts).values, expected)


@pytest.mark.parametrize("name", [MINILM, E5])
def test_trained_embedding_models(oracle, opened, name):
    folder, texts = download(name), [*TEXTS, TOO_LONG]
    expected = oracle.SentenceTransformer(str(folder)).encode(texts)
    assert_matches(opened(folder).embed(texts, truncate=True).values, expected)


def test_trained_cross_encoder(oracle, opened):
    folder, texts = download(CROSS_ENCODER), [*TEXTS, TOO_LONG]
    expected = oracle.CrossEncoder(str(folder)).predict([(QUERY, text) for text in texts])
    assert_matches(opened(folder).rerank(QUERY, texts, truncate=True).values, expected)
