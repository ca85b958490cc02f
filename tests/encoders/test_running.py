"""Encoders beside a chat model and each other: turns, batches, memory and cancellation."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

import ds4
from ds4.cancellation import AbandonedError, cancellable
from ds4.engine.encoders import turns
from ds4.engine.loop import StepLoop
from ds4.model import memory
from ds4.model.encoder import EncoderModel
from tests.support.encoders import LAYERS, MAX_TOKENS, update

PASSAGES = [f"Passage {number} " + "runs on " * (number % 17) for number in range(200)]


@pytest.fixture
def on_layer(monkeypatch):
    """Calls the given function with the batch after each layer, before the encoder may pause."""

    def watch(callback):
        run = EncoderModel.run

        def watched(self, inputs, between_layers=lambda: None):
            return run(self, inputs, lambda: (callback(inputs), between_layers()))

        monkeypatch.setattr(EncoderModel, "run", watched)

    return watch


def test_batches_are_short_and_sorted_and_results_keep_their_order(tiny_encoder, opened, on_layer):
    model, batches = opened(tiny_encoder()), {}
    on_layer(lambda inputs: batches.setdefault(id(inputs), inputs))
    vectors = model.embed(PASSAGES).values
    lengths = [[len(own.tokens) for own in batch] for batch in batches.values()]
    assert all(sum(batch) <= 2048 and len(batch) > 1 for batch in lengths[:-1])
    flat = [length for batch in lengths for length in batch]
    assert flat == sorted(flat, reverse=True)
    for index in (0, 16, 199):
        np.testing.assert_allclose(
            model.embed([PASSAGES[index]]).values[0], vectors[index], atol=1e-5
        )


def test_layers_and_chat_steps_take_turns(tiny_encoder, tiny_model, on_layer, monkeypatch):
    # With no deadline in reach, the order of events does not depend on the machine's speed.
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0)
    monkeypatch.setattr(turns, "_STEP_PATIENCE_SECONDS", 60)
    monkeypatch.setattr(turns, "_ENCODER_PATIENCE_SECONDS", 60)
    events, step = [], StepLoop.step
    monkeypatch.setattr(
        StepLoop, "step", lambda loop: (events.append("("), step(loop), events.append(")"))
    )
    with ds4.load(tiny_model(script=None).path) as chat, ds4.load(tiny_encoder()) as encoder:
        on_layer(lambda _: events.append("L"))
        reply = chat.stream("Hello", logit_bias={ord("a"): 100})
        next(reply)
        encoder.embed(PASSAGES[:100])
        reply.close()
    trace = "".join(events)
    assert "(L" not in trace
    assert trace.count("L(") > trace.count("L") // 3 > 5


def test_a_step_does_not_wait_out_a_layer_that_never_ends(tiny_encoder, tiny_model, on_layer):
    in_layer, replied = threading.Event(), threading.Event()
    with ds4.load(tiny_model().path) as chat, ds4.load(tiny_encoder()) as encoder:
        on_layer(lambda _: (in_layer.set(), replied.wait(60)))
        with ThreadPoolExecutor() as pool:
            indexing = pool.submit(encoder.embed, PASSAGES[:8])
            in_layer.wait(60)
            assert chat.chat("Hello", max_tokens=3).completion_tokens == 3
            assert not indexing.done()
            replied.set()


def test_a_query_overtakes_a_corpus(tiny_encoder, opened, on_layer):
    model, started, seen = opened(tiny_encoder()), threading.Event(), []

    def note(inputs):
        seen.append(len(inputs[0].tokens))
        started.set()
        while len(seen) == 1 and model._engine._thread._work_queue.empty():
            threading.Event().wait(0.001)

    on_layer(note)
    with ThreadPoolExecutor() as pool:
        pool.submit(model.embed, PASSAGES)
        started.wait(60)
        model.embed(["q" * (MAX_TOKENS - 2)])
    assert seen.index(MAX_TOKENS) == LAYERS


def test_work_ends_within_a_layer_when_its_client_leaves(tiny_encoder, opened, on_layer):
    model, left, layers = opened(tiny_encoder()), threading.Event(), []
    on_layer(lambda _: (layers.append(1), left.set()))
    with cancellable(left), pytest.raises(AbandonedError):
        model.embed(PASSAGES)
    assert len(layers) == 1
    assert model.embed(["next"]).tokens == 6


def test_an_encoder_takes_little_from_the_budget_and_gives_it_back(tiny_encoder, tiny_model):
    with ds4.load(tiny_model().path):
        allowance = list(memory._allowances.values())[-1]
        before = allowance.total_bytes
        with ds4.load(tiny_encoder()):
            assert 0 < before - allowance.total_bytes < 16 * memory.MB
        assert allowance.total_bytes == before
    assert not any(thread.name.startswith("ds4-encoder") for thread in threading.enumerate())


def test_the_python_api(tiny_encoder, tiny_model):
    with ds4.load(tiny_encoder()) as model:
        vectors = model.embed(np.array(["one", "two"]))
        assert vectors.shape == (2, 64)
        assert model.embed([]).shape == (0, 64)
        assert model.context == MAX_TOKENS
        short = model.embed("two", dimensions=8)
        np.testing.assert_allclose(
            short, vectors[1, :8] / np.linalg.norm(vectors[1, :8]), atol=1e-6
        )
        assert model.embed("a" * 10**6, truncate=True).shape == (64,)
        for call, message in {
            lambda: model.embed("a" * 10**6): "1000000 characters",
            lambda: model.embed([b"bytes"]): "texts must be",
            lambda: model.embed("a", dimensions=1.5): "from 1 to 64",
            lambda: model.chat("Hello"): "cannot write text",
            lambda: model.rerank("a", ["b"]): "only makes embeddings",
        }.items():
            with pytest.raises(ds4.RequestError, match=message):
                call()
    with pytest.raises(ds4.EngineError, match="shut down"):
        model.embed("late")
    with ds4.load(tiny_encoder("bert", True)) as model:
        scores = model.rerank("why?", ["one", "two", "one"])
        assert scores[0] == pytest.approx(scores[2]) != scores[1]
    with ds4.load(tiny_model().path) as model, pytest.raises(ds4.RequestError, match="chat model"):
        model.embed("one")


def test_closing_frees_the_weights_and_so_does_a_failed_load(tiny_encoder, copy_of):
    broken = copy_of()
    update(broken / "config.json", hidden_size=32)
    gc.collect()
    before = mx.get_active_memory()
    with ds4.load(tiny_encoder("gemma3_text")) as model:
        model.embed(PASSAGES[:20])
        held = mx.get_active_memory() - before
    with pytest.raises(ds4.ModelError, match="weights do not fit"):
        ds4.load(broken)
    assert mx.get_active_memory() - before < held / 20
    assert not any(thread.name.startswith("ds4-encoder") for thread in threading.enumerate())
