import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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
