import gc
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import psutil
import pytest

import ds4
from tests.support.script import Script


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return tiny_model()


@pytest.fixture(scope="module")
def model(tiny):
    with ds4.load(tiny.path, context=500) as model:
        yield model


def test_chat_thinks_answers_and_reuses_the_turn_before(model, tiny):
    history = [{"role": "user", "content": "A question of some length?"}]
    first = model.chat(history)
    assert (first.reasoning, first.text) == (tiny.script.thought_text, tiny.script.answer_text)
    assert (first.finish_reason, model.name, model.context) == ("stop", "tiny-qwen3", 500)
    history += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "More?"}]
    second = model.chat(history, think=False)
    assert second.reasoning == ""
    assert second.prompt_tokens > second.cached_tokens > len(history[0]["content"])


def test_the_stream_adds_up_to_the_reply(model):
    chunks, reply = list(model.stream("Hi", thinking_budget=2)), model.chat("Hi", thinking_budget=2)
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert "".join(chunk.reasoning for chunk in chunks) == reply.reasoning == "Hmmm, pondering"


def test_completions_from_several_threads(model):
    options = [{"max_tokens": 1}, {"stop": " yo"}, {"logit_bias": {65: 100}, "max_tokens": 3}]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda own: model.complete("abc", **own), options))
    assert [reply.text for reply in replies] == ["Ahoy", "Ahoy matey,", "AAA"]


def test_mistakes_are_named(model):
    with pytest.raises(TypeError, match="'temprature'"):
        model.chat("Hi", temprature=1)
    with pytest.raises(ds4.RequestError, match=r"messages\[0\]"):
        model.chat([{"role": "robot", "content": "Hi"}])
    with pytest.raises(ds4.ContextOverflowError):
        model.chat("x" * 600)
    with pytest.raises(ds4.ModelError, match="no-such-folder"):
        ds4.load("./no-such-folder")


def test_a_program_that_abandons_a_stream_and_never_closes_still_exits_cleanly(tiny_model):
    folder = tiny_model(script=Script(endless=True)).path
    program = (
        "import sys, ds4\n"
        "assert 'mlx' not in sys.modules\n"
        "stream = ds4.load(sys.argv[1]).stream('Hi', think=False)\n"
        "print(next(stream).text)"
    )
    result = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "Ahoy\n", "")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 2.5),
        ("max_tokens", "5"),
        ("max_tokens", True),
        ("temperature", "hot"),
        ("temperature", float("inf")),
        ("top_k", 1.5),
        ("top_p", 1.1),
        ("seed", 0.5),
        ("stop", [1]),
        ("stop", 7),
        ("logit_bias", {1.5: 1}),
        ("logit_bias", {1: float("nan")}),
        ("logit_bias", [1]),
        ("thinking_budget", 2.5),
        ("think", "no"),
    ],
)
def test_a_bad_argument_is_refused_before_any_work(model, name, value):
    before = model._service.status().forwarded_tokens
    with pytest.raises(ds4.RequestError, match=name) as raised:
        model.chat("Hi", **{name: value})
    assert raised.value.field == name
    assert model._service.status().forwarded_tokens == before


def test_bad_prompts_and_load_arguments_are_named(model, tiny):
    for prompt in ([1.5], ["a"], None, 5):
        with pytest.raises(ds4.RequestError, match="prompt"):
            model.complete(prompt)
    for messages in (None, {"role": "user", "content": "Hi"}):
        with pytest.raises(ds4.RequestError, match="messages must be"):
            model.chat(messages)
    for name, value in {"context": 2.5, "memory_mb": "8", "trust_remote_code": "no"}.items():
        with pytest.raises(ds4.RequestError, match=name):
            ds4.load(tiny.path, **{name: value})


def test_values_that_python_programs_have_at_hand_are_taken(model):
    options = {"max_tokens": np.int64(2), "top_k": 5.0, "stop": {"", "zz"}, "seed": None}
    bias = {np.int32(65): 1000, 66: float("-inf")}
    assert model.complete(np.array([97, 98]), logit_bias=bias, **options).text == "AA"
    assert model.chat("Hi", think=0, presence_penalty=3, max_tokens=1).text == "Ahoy"


def test_loading_and_closing_leaves_nothing_behind(tiny, caplog):
    def cycle():
        with ds4.load(tiny.path) as model:
            model.chat("Hi", max_tokens=2)
        return weakref.ref(model._service)

    def counts():
        gc.collect()
        # Another loaded model's watchdog opens a file for a moment each second.
        files = min(time.sleep(0.05) or process.num_fds() for _ in range(5))
        return np.array([process.num_threads(), files, mx.get_active_memory()])

    process = psutil.Process()
    cycle(), cycle()
    before = counts()
    services = [cycle() for _ in range(20)]
    # The last model's threads may still be ending.
    assert (counts() - before <= [3, 0, 4096]).all()
    assert not any(service() for service in services[:-1])
    assert not caplog.messages
