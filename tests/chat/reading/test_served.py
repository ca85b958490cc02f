"""The reading rules through the real engine and server, and the prompts that follow."""

import json

import pytest

from ds4.chat.output.loops import LOOP_TOKENS
from tests.chat.reading.support import CHAT, calls_text, outcome
from tests.chat.replies import extend, feed, results
from tests.chat.vendors import vendor
from tests.server.deployment import ANSWER, HELLO, THOUGHT, WEATHER, deploy
from tests.support.script import Script

CHATS = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = ("<tool_call>", '\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n', "</tool_call>")


def reply(deployment, **fields):
    """The whole reply's message and finish reason. The streamed one must have the same text."""
    fields = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_tokens": 60, **fields}
    create = deployment.openai.chat.completions.create
    (choice,) = create(**fields).choices
    chunks = [each for chunk in create(**fields, stream=True) for each in chunk.choices]
    assert "".join(each.delta.content or "" for each in chunks) == (choice.message.content or "")
    assert chunks[-1].finish_reason == choice.finish_reason
    return choice.message, choice.finish_reason


def test_the_reply_ends_where_the_model_invents_a_turn_unless_it_ignores_the_end(tiny_model):
    script = Script(chains=((" landlubber!", "<|im_start|>", "userXY", "Thankee!"),))
    with deploy(tiny_model(script=script)) as deployment:
        message, reason = reply(deployment)
        assert (message.content, reason) == (ANSWER, "stop")
        message, reason = reply(deployment, max_tokens=14, extra_body={"ignore_eos": True})
        assert message.content.startswith(f"{ANSWER}<|im_start|>userXYThankee!")
        assert reason == "length"


def test_a_thought_that_the_model_closes_again_after_its_budget_leaves_no_marker(tiny_model):
    # The spelled marker stands for the token, whose own successor is taken.
    script = Script(thinking="endless", chains=(("\n\n", "</thi", "nk>\n", "Ahoy"),))
    with deploy(tiny_model(script=script)) as deployment:
        message, _ = reply(deployment, extra_body={"thinking_budget": 4})
    assert (message.reasoning_content, message.content) == (THOUGHT, ANSWER)


def test_a_quoted_call_is_text(tiny_model):
    pieces = ("\n\n", "Ye could send `", *CALL, "` but nay.")
    with deploy(tiny_model(script=Script(chains=(pieces,)))) as deployment:
        message, reason = reply(deployment, tools=TOOLS)
    assert (message.content, message.tool_calls, reason) == ("".join(pieces[1:]), None, "stop")


def test_a_repaired_call_is_replayed_so_that_the_next_step_computes_only_the_result(tiny_model):
    damaged = '\n{"name": "get_weather", "arguments": {"city": "Os\\lo}}\n'
    script = Script(call=("get_weather", {}), chains=(("<tool_call>", damaged, "</tool_call>"),))
    with deploy(tiny_model(script=script)) as deployment:
        first = deployment.post(CHATS, tools=TOOLS, temperature=0)
        turn = first["choices"][0]["message"]
        (call,) = turn["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Os\\lo"}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"}
        second = deployment.post(CHATS, tools=TOOLS, messages=[*HELLO, turn, result], max_tokens=1)
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("qwen3.5", lambda text: text.replace("\n</parameter>", "")),
        ("qwen3.5", lambda text: text.replace("<tool_call>\n", "")),
        ("qwen3", lambda text: text.replace('"ls"', '"ls')),
        (
            "qwen3",
            lambda text: text.replace("<tool_call>", "```json").replace("</tool_call>", "```"),
        ),
        ("qwen3", lambda text: text + "\n<|im_start|>user"),
        ("smollm3", lambda text: text.replace("</tool_call>", "")),
        ("v4", lambda text: text.replace("tool_calls>", "toolcalls>")),
        ("gemma4", lambda text: text.replace('<|"|>', '"')),
        ("gpt-oss", lambda text: text.replace("}", "]}")),
    ],
)
def test_the_prompt_after_a_repaired_call_is_predicted_and_holds_the_call_once(name, damage):
    model = vendor(name)
    format, style = model.format, model.format.thinker.style
    prompt = format.prompt(CHAT)
    opening = "" if prompt.plan.start == "thinking" else style.open + "\n"
    closing = style.close if name == "gpt-oss" else style.end(may_call=True)
    text = f"{opening}Hm{closing}{damage(calls_text(name, {'cmd': 'ls'}))}"
    turn = feed(format.parser(prompt, ()), tokens := model.encode(text))
    assert outcome(turn) == ("", [{"cmd": "ls"}])

    prefix = format.next_prefix(CHAT, turn).tokens
    later = format.prompt(extend(CHAT, turn, *results(turn)))
    assert later.tokens[: len(prefix)] == prefix
    assert later.text.removeprefix(prompt.text).count("ls") == 1 + text.count("calls")
    if "<|im_start|>" not in text:
        assert later.tokens[: len(prompt.tokens) + len(tokens)] == prompt.tokens + tokens


def test_a_thought_in_a_loop_is_closed_unless_the_request_ignores_the_end(tiny_model):
    limit = LOOP_TOKENS + 20
    with deploy(tiny_model(script=Script(thinking="endless"))) as deployment:
        closed, endless = (
            deployment.post(CHATS, max_tokens=limit, temperature=0, ignore_eos=ignore)
            for ignore in (False, True)
        )
    assert closed["choices"][0]["message"]["content"] == ANSWER
    assert closed["usage"]["completion_tokens_details"]["reasoning_tokens"] == LOOP_TOKENS
    assert endless["usage"]["completion_tokens_details"]["reasoning_tokens"] == limit
