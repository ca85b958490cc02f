"""A trained model finishes a task of two tool steps through each API's SDK."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from tests.server.deployment import deploy

pytestmark = [pytest.mark.trained, pytest.mark.timeout(1800)]

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
FUNCTIONS = [{"name": "read_file", "description": "Gives a file's text.", "parameters": PATH}]
OPENAI_TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
LIMIT = 80


@dataclass
class Step:
    text: str
    calls: list
    """Each call's id, name and arguments."""
    cached_tokens: int
    total_tokens: int


class ChatCompletions:
    def ask(self, server, history):
        reply = server.openai.chat.completions.create(
            model="any", messages=history, tools=OPENAI_TOOLS, temperature=0, max_tokens=LIMIT
        )
        message, usage = reply.choices[0].message, reply.usage
        history.append(message)
        made = message.tool_calls or []
        calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in made]
        cached = usage.prompt_tokens_details.cached_tokens
        return Step(message.content, calls, cached, usage.total_tokens)

    def result(self, call_id, name, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}


class Responses:
    def ask(self, server, history):
        tools = [{"type": "function", **each} for each in FUNCTIONS]
        reply = server.openai.responses.create(
            model="any", input=history, tools=tools, temperature=0, max_output_tokens=LIMIT
        )
        history += reply.output
        made = [item for item in reply.output if item.type == "function_call"]
        calls = [(c.call_id, c.name, json.loads(c.arguments)) for c in made]
        cached = reply.usage.input_tokens_details.cached_tokens
        return Step(reply.output_text, calls, cached, reply.usage.total_tokens)

    def result(self, call_id, name, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}


class Anthropic:
    def ask(self, server, history):
        tools = [{**each, "input_schema": each["parameters"]} for each in FUNCTIONS]
        reply = server.anthropic.messages.create(
            model="any",
            messages=history,
            tools=tools,
            max_tokens=LIMIT,
            extra_body={"temperature": 0},
        )
        history.append(reply.to_param())
        text = "".join(block.text for block in reply.content if block.type == "text")
        calls = [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"]
        usage, cached = reply.usage, reply.usage.cache_read_input_tokens
        return Step(text, calls, cached, cached + usage.input_tokens + usage.output_tokens)

    def result(self, call_id, name, text):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return {"role": "user", "content": [block]}


class Ollama:
    def ask(self, server, history):
        before = server.metrics()["ds4_cached_tokens_total"]  # The SDK has no field for these.
        options = {"temperature": 0, "num_predict": LIMIT}
        reply = server.ollama.chat("any", history, tools=OPENAI_TOOLS, options=options)
        history.append(reply.message)
        calls = [
            ("", c.function.name, c.function.arguments) for c in reply.message.tool_calls or []
        ]
        cached = server.metrics()["ds4_cached_tokens_total"] - before
        total = reply.prompt_eval_count + reply.eval_count
        return Step(reply.message.content, calls, cached, total)

    def result(self, call_id, name, text):
        return {"role": "tool", "tool_name": name, "content": text}


@pytest.fixture(scope="module")
def server(smollm3_8bit):
    settings = {"kernels": "auto", "think": False, "context": 2048, "memory_mb": 4500}
    with deploy(SimpleNamespace(path=smollm3_8bit), **settings) as deployment:
        deployment.http.timeout = 900
        yield deployment


# Each API has files of its own, so that no step finds its reply in the cache.
@pytest.mark.parametrize(
    ("api", "first", "second", "code"),
    [
        (ChatCompletions(), "door.txt", "a17.txt", "5291"),
        (Responses(), "safe.txt", "b28.txt", "6302"),
        (Anthropic(), "gate.txt", "c39.txt", "7413"),
        (Ollama(), "lock.txt", "d41.txt", "8524"),
    ],
    ids=["chat", "responses", "anthropic", "ollama"],
)
def test_two_tool_steps_each_compute_only_their_result(server, api, first, second, code):
    history = [{"role": "user", "content": f"Read {first} and tell me the code."}]
    files = {first: f"The code has moved. Call read_file on {second} now.", second: f"Code: {code}"}
    step = api.ask(server, history)
    for path, text in files.items():
        assert [made[1:] for made in step.calls] == [("read_file", {"path": path})], step.text
        history.append(api.result(step.calls[0][0], "read_file", text))
        previous, step = step, api.ask(server, history)
        # The stop token is sampled, but first computed as part of the next prompt.
        assert step.cached_tokens >= previous.total_tokens - 1
    assert not step.calls
    assert code in step.text
