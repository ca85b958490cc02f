"""SmolLM2-135M-Instruct, the one real chat model that is small enough to test with."""

from contextlib import closing

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import generate_step

from ds4.engine.request import Sampling
from ds4.model.forward.probe import Packing
from ds4.service.startup import start
from ds4.settings import Settings, Speculation
from tests.support.asking import ask, ask_all, chat_request

GREEDY = Sampling(temperature=0)


def test_greedy_output_without_kernels_equals_mlx_lms(smollm2):
    question = "Name a primary colour."
    model, tokenizer = mlx_lm.load(str(smollm2))
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    expected = [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=24)]
    with closing(start(Settings(model=str(smollm2), kernels="off"))) as service:
        answer = ask(service, question, sampling=GREEDY, max_tokens=24, ignore_eos=True)
    assert answer.started.prompt_tokens == len(prompt)
    assert answer.ids == expected


@pytest.mark.parametrize("kv_bits", [None, 8, 4])
@pytest.mark.parametrize("weights", ["smollm2", "smollm2_4bit"])
def test_rounding_does_not_turn_batching_off(request, caplog, weights, kv_bits):
    folder, no_drafts = request.getfixturevalue(weights), Speculation(types=("none",))
    settings = Settings(model=str(folder), kv_bits=kv_bits, speculation=no_drafts)
    with caplog.at_level("INFO", "ds4"):
        start(settings).close()
    assert f"Batches: {Packing.ROUTED.value}" in caplog.messages


def test_it_answers_and_stops_alone_and_in_a_batch(smollm2_4bit):
    countries = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
    requests = [
        chat_request(f"What is the capital of {country}?", sampling=GREEDY, max_tokens=200)
        for country in countries
    ]
    with closing(start(Settings(model=str(smollm2_4bit)))) as service:
        alone, batch = ask_all(service, requests[:1]), ask_all(service, requests)
    for answer, capital in zip(alone + batch, ["Paris", *countries.values()], strict=True):
        assert capital in answer.message.content
        assert "<|" not in answer.message.content
    assert alone[0].finished.reason == "stop"
