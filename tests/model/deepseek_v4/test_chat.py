"""V4's prompt format, and chats through the server with a folder that ships no template."""

import json
import shutil
from datetime import datetime
from itertools import product

import openai
import pytest

from ds4.chat.prompt.template import Template as Renderer
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer
from ds4.service.startup import start
from ds4.settings import Settings
from tests.support.script import Script
from tests.support.serving import serving
from tests.support.templates import Template, shared_template

END = "<｜end▁of▁sentence｜>"
BARE = Template(
    None,
    special=("<｜User｜>", "<｜Assistant｜>"),
    markers=("<think>", "</think>", "｜DSML｜"),
    end=END,
    bos="<｜begin▁of▁sentence｜>",
)
ANSWERS = Script(chains=(("</think>", "Ahoy", " matey,"),))
# A script cannot repeat a token, so these pieces spell the marker out.
CALL = (
    "\n\n<｜DSML｜tool_",
    'calls>\n<｜DSML｜invoke name="forec',
    'ast">\n<｜DSML｜parameter name="city" string="true">Os',
    'lo</｜DSML｜parameter>\n<｜DSML｜parameter name="days" string="false">3</｜DSML｜parameter>',
    "\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
)
SCHEMA = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOL = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "Vær <og> vind",
        "parameters": {"type": "object", "properties": SCHEMA},
    },
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*arguments):
    calls = [{"function": {"name": "forecast", "arguments": each}} for each in arguments]
    return say("assistant", None, reasoning_content="Look it up.", tool_calls=calls)


QUESTION, REPLY = say("user", "Hi"), say("assistant", "Hello", reasoning_content="Greet.")
CHATS = [
    [QUESTION],
    [say("system", "Be brief."), QUESTION, REPLY],
    [say("system", "A"), QUESTION, REPLY, say("system", "B"), QUESTION, say("developer", "C")],
    [QUESTION, say("assistant", ""), REPLY, QUESTION],
    [
        QUESTION,
        calling({"city": " Å\n", "items": [1, "ø"], "on": True, "off": None}, {}),
        say("tool", "rain"),
        say("tool", None),
        QUESTION,
        REPLY,
        QUESTION,
    ],
]


@pytest.fixture(scope="module")
def answering(tiny_model):
    return tiny_model("deepseek_v4", template=BARE, script=ANSWERS).path


def with_template(folder, text, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "chat_template.jinja").write_text(text, encoding="utf-8")
    return load_tokenizer(ModelSource.read(copy))


def test_our_template_renders_what_the_published_one_does(answering, tmp_path):
    published = shared_template("deepseek-ai-DeepSeek-V4")
    theirs = Renderer(with_template(answering, published, tmp_path))
    ours = Renderer(load_tokenizer(ModelSource.read(answering)))
    assert theirs.source == published != ours.source
    efforts = [{"reasoning_effort": level} for level in ("low", "high", "max")]
    extras = [{}, {"drop_thinking": False}, *efforts]
    both = (True, False)
    for chat, tools, think, opens, options in product(CHATS, ([], [TOOL] * 2), both, both, extras):
        how = {"think": think, "open_reply": opens, "options": options, "now": datetime.min}
        assert ours.render(chat, tools, **how) == theirs.render(chat, tools, **how)


def test_a_stub_of_a_template_gives_way(answering, tmp_path):
    stub = "{{ thinking_mode }}{% for message in messages %}{{ message.content }}{% endfor %}"
    built_in = load_tokenizer(ModelSource.read(answering)).templates
    assert with_template(answering, stub, tmp_path).templates == built_in


def connect(folder, trace):
    service = start(Settings(model=str(folder), trace=trace))
    with serving(service) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="-") as client:
        yield client, service
    service.close()


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("trace") / "trace.jsonl"


@pytest.fixture(scope="module")
def served(answering, trace):
    yield from connect(answering, trace)


@pytest.fixture
def calls_tools(tiny_model):
    script = Script(chains=(("</think>", *CALL),))
    yield from connect(tiny_model("deepseek_v4", template=BARE, script=script).path, None)


def test_it_is_listed_under_deepseeks_names(served):
    client, _ = served
    names = ["tiny-deepseek_v4", "deepseek-v4-flash", "deepseek-chat", "deepseek-reasoner"]
    assert [model.id for model in client.models.list()] == names
    assert client.models.retrieve("deepseek-chat").id == "deepseek-chat"


@pytest.mark.parametrize(
    ("name", "thinks"),
    [("deepseek-v4-flash", True), ("deepseek-reasoner", True), ("deepseek-chat", False)],
)
def test_the_name_decides_thinking(served, name, thinks):
    reply = served[0].chat.completions.create(model=name, messages=[QUESTION]).choices[0].message
    assert reply.content == ANSWERS.answer_text
    assert getattr(reply, "reasoning_content", None) == (ANSWERS.thought_text if thinks else None)


def test_the_most_effort_opens_the_prompt(served, trace):
    client, service = served
    client.chat.completions.create(model="-", messages=[QUESTION], reasoning_effort="max")
    service.wait_until_idle()
    lines = [json.dumps(json.loads(line), ensure_ascii=False) for line in trace.open()]
    assert any(f"{BARE.bos}Reasoning Effort: Beyond maximum" in line for line in lines)


def test_the_second_turn_of_a_thinking_chat_resumes_after_the_first_answer(served):
    client, service = served
    chat = [say("user", "Tell me of the sea and all that is in it.")]
    first = client.chat.completions.create(model="-", messages=chat)
    service.wait_until_idle()
    chat += [say("assistant", first.choices[0].message.content), say("user", "More")]
    usage = client.chat.completions.create(model="-", messages=chat).usage
    assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens <= len("More") + 3


def test_a_dsml_call_and_its_result(calls_tools):
    client, _ = calls_tools
    first = client.chat.completions.create(model="-", messages=[QUESTION], tools=[TOOL])
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "forecast")
    assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 3}
    assert choice.message.reasoning_content == ANSWERS.thought_text
    chat = [QUESTION, choice.message, say("tool", "rain", tool_call_id=call.id)]
    second = client.chat.completions.create(model="-", messages=chat, tools=[TOOL])
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
