"""llama-server's routes, and filling in the middle on every route that can."""

from dataclasses import replace

import pytest

from tests.server.deployment import HELLO, WEATHER, assert_refused, deploy
from tests.support.script import Script
from tests.support.templates import PROMPT_OPENS

FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>")
GAP = {"input_prefix": "def f():", "input_suffix": "f()"}
MIDDLE = " return 42"


@pytest.fixture(scope="module")
def coder(tiny_model):
    template = replace(PROMPT_OPENS, special=(*PROMPT_OPENS.special, *FIM), bos="<s>")
    script = Script(chains=(("<|fim_middle|>", " return", " 42", "<|fim_pad|>", "Junk"),))
    with deploy(tiny_model(template=template, script=script), context=512, top_k=7) as deployment:
        yield deployment


def test_tokenize_and_detokenize_are_inverses(coder):
    text = "é<|im_start|>"
    tokens = coder.post("/tokenize", content=text)["tokens"]
    assert tokens == coder.model.encode(text)
    assert coder.post("/detokenize", tokens=tokens) == {"content": text}
    assert coder.post("/tokenize", content=text, parse_special=False)["tokens"] == [*text.encode()]
    entries = coder.post("/tokenize", content=text, add_special=True, with_pieces=True)["tokens"]
    assert [entry["piece"] for entry in entries] == ["<s>", [0xC3], [0xA9], "<|im_start|>"]
    assert [entry["id"] for entry in entries[1:]] == tokens
    assert len(coder.post("/tokenize", content="x" * 600)["tokens"]) == 600
    assert (coder.post("/tokenize"), coder.post("/detokenize")) == ({"tokens": []}, {"content": ""})


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        ("/tokenize", {"content": 5}, "content"),
        ("/detokenize", {"tokens": ["a"]}, "tokens"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
        ("/apply-template", {}, "messages"),
        ("/infill", {"input_prefix": ""}, "input_suffix"),
        ("/infill", {**GAP, "input_extra": [{}]}, "input_extra[0].text"),
    ],
)
def test_a_wrong_field_is_named(coder, path, fields, field):
    response = coder.send(path, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_apply_template_gives_the_prompt_that_a_chat_gets(coder):
    fields = {"messages": HELLO, "tools": [{"function": WEATHER}], "enable_thinking": False}
    prompt = coder.post("/apply-template", **fields)["prompt"]
    assert prompt.endswith("Hello<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    usage = coder.post("/v1/chat/completions", **fields)["usage"]
    assert len(coder.post("/tokenize", content=prompt)["tokens"]) == usage["prompt_tokens"]


def test_props_has_the_context_the_defaults_and_the_template(coder):
    props = coder.http.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], props["total_slots"]) == (512, 16)
    assert (settings["params"]["top_k"], settings["params"]["temperature"]) == (7, 0)
    assert (props["bos_token"], props["eos_token"]) == ("<s>", "<|im_end|>")
    assert props["chat_template"] == PROMPT_OPENS.text


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_each_route_fills_the_middle_from_the_same_prompt(coder):
    size = len(coder.model.encode("<s><|fim_prefix|>def f():<|fim_suffix|>f()<|fim_middle|>"))
    reply = coder.openai.completions.create(model="any", prompt="def f():", suffix="f()")
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == (MIDDLE, size)
    reply = coder.ollama.generate("any", "def f():", suffix="f()")
    assert (reply.response, reply.prompt_eval_count) == (MIDDLE, size)
    assert "insert" in coder.ollama.show("any").capabilities
    reply = coder.post("/infill", **GAP)
    assert (reply["content"], reply["tokens_evaluated"], reply["stop_type"]) == (
        MIDDLE,
        size,
        "eos",
    )
    *pieces, last = coder.frames("/infill", **GAP, stop=["42"])
    assert "".join(piece["content"] for piece in pieces) == " return "
    assert (last["stop"], last["stop_type"], last["stopping_word"]) == (True, "word", "42")


def test_an_editor_warms_the_cache_with_other_files(coder):
    extra = [{"filename": "a.py", "text": "x" * 200}]
    warmed = coder.post("/infill", input_prefix="", input_suffix="", input_extra=extra, n_predict=0)
    assert (warmed["content"], warmed["stop_type"]) == ("", "limit")
    fields = ["content", "timings/cache_n", "no/such"]
    reply = coder.post("/infill", **GAP, input_extra=extra, response_fields=fields)
    assert (list(reply), reply["content"]) == (fields[:2], MIDDLE)
    assert reply["timings/cache_n"] > 200


@pytest.mark.parametrize("path", ["/v1/completions", "/api/generate", "/infill"])
def test_a_model_without_the_tokens_says_so(talker, path):
    message = assert_refused(talker.send(path, suffix="f()", **GAP), 400)
    assert message == "this model has no tokens for filling in the middle"
