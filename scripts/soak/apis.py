"""One conversation in the words of each API, and each API's reply read back."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ds4.chat.conversation import Message, ToolCall
from scripts.soak.oracle import TOOL

Json = dict[str, Any]
Prompt = TypeVar("Prompt")


@dataclass
class Reply:
    stored_as: str = ""
    """The id by which a later request can continue it."""
    reasoning: str = ""
    text: str = ""
    call_id: str = ""
    call_name: str = ""
    arguments: str = ""
    prompt_tokens: int | None = None
    """Comes last in every stream, so a cut one has none."""

    def message(self) -> Message:
        call = ToolCall(self.call_id, self.call_name, self.arguments)
        calls = (call,) if self.call_name else ()
        return Message("assistant", self.text, self.reasoning or None, calls)


@dataclass(frozen=True)
class Api(Generic[Prompt]):
    path: str
    write: Callable[[Prompt, Json, int], Json]
    """From the messages or text, the sampling fields and the token limit."""
    read: Callable[[Reply, Json], None]
    """Adds a whole body, or one frame of a stream."""

    def reply(self, text: str) -> Reply:
        reply = Reply()
        for line in text.split("\n"):
            if (data := line.removeprefix("data: ")).startswith("{"):
                self.read(reply, json.loads(data))
        return reply


def _turns(messages: Sequence[Message]) -> list[Json]:
    return [
        {
            "role": message.role,
            "content": message.content,
            "thinking": message.reasoning,
            "tool_call_id": message.tool_call_id,
            "tool_calls": [
                {"id": c.id, "function": {"name": c.name, "arguments": json.loads(c.arguments)}}
                for c in message.tool_calls
            ],
        }
        for message in messages
    ]


def _write_chat(messages: Sequence[Message], sampling: Json, limit: int) -> Json:
    return sampling | {
        "messages": _turns(messages),
        "tools": [{"type": "function", "function": TOOL}],
        "max_tokens": limit,
        "stream_options": {"include_usage": True},
    }


def _read_chat(reply: Reply, frame: Json) -> None:
    for choice in frame["choices"]:
        part = choice.get("message") or choice["delta"]
        reply.reasoning += part.get("reasoning_content") or ""
        reply.text += part.get("content") or ""
        for call in part.get("tool_calls") or ():
            reply.call_id += call.get("id") or ""
            reply.call_name += call["function"].get("name") or ""
            reply.arguments += call["function"].get("arguments") or ""
    if frame.get("usage"):
        reply.prompt_tokens = frame["usage"]["prompt_tokens"]


def _write_ollama(messages: Sequence[Message], sampling: Json, limit: int) -> Json:
    return {
        "messages": _turns(messages),
        "tools": [{"type": "function", "function": TOOL}],
        "options": sampling | {"num_predict": limit},
    }


def _read_ollama(reply: Reply, frame: Json) -> None:
    reply.reasoning += frame["message"].get("thinking") or ""
    reply.text += frame["message"]["content"]
    for call in frame["message"].get("tool_calls") or ():
        reply.call_id += call["id"]
        reply.call_name += call["function"]["name"]
        reply.arguments += json.dumps(call["function"]["arguments"], ensure_ascii=False)
    reply.prompt_tokens = frame.get("prompt_eval_count")


def _blocks(message: Message) -> Iterator[Json]:
    if message.reasoning:
        yield {"type": "thinking", "thinking": message.reasoning}
    if message.role == "tool":
        result = {"tool_use_id": message.tool_call_id, "content": message.content}
        yield {"type": "tool_result", **result}
    elif message.content:
        yield {"type": "text", "text": message.content}
    for c in message.tool_calls:
        yield {"type": "tool_use", "id": c.id, "name": c.name, "input": json.loads(c.arguments)}


def _write_anthropic(messages: Sequence[Message], sampling: Json, limit: int) -> Json:
    turns = [
        {"role": "user" if each.role == "tool" else each.role, "content": list(_blocks(each))}
        for each in messages
    ]
    tool = {"name": TOOL["name"], "input_schema": TOOL["parameters"]}
    return sampling | {"messages": turns, "tools": [tool], "max_tokens": limit}


def _read_anthropic(reply: Reply, frame: Json) -> None:
    for part in frame.get("content") or [frame.get("content_block") or frame.get("delta") or {}]:
        reply.reasoning += part.get("thinking", "")
        reply.text += part.get("text", "")
        reply.call_id += part.get("id", "")
        reply.call_name += part.get("name", "")
        reply.arguments += part.get("partial_json", "")
        if part.get("input"):
            reply.arguments += json.dumps(part["input"], ensure_ascii=False)
    if usage := frame.get("usage"):
        reply.prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]


def _items(message: Message) -> Iterator[Json]:
    if message.reasoning:
        yield {"type": "reasoning", "content": message.reasoning}
    if message.role == "tool":
        result = {"call_id": message.tool_call_id, "output": message.content}
        yield {"type": "function_call_output", **result}
    elif message.content:
        yield {"role": message.role, "content": message.content}
    for c in message.tool_calls:
        yield {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}


def _write_responses(messages: Sequence[Message], sampling: Json, limit: int) -> Json:
    return sampling | {
        "input": [item for message in messages for item in _items(message)],
        "tools": [{"type": "function", **TOOL}],
        "max_output_tokens": limit,
    }


def _read_responses(reply: Reply, frame: Json) -> None:
    match frame.get("type"):
        case "response.reasoning_text.delta":
            reply.reasoning += frame["delta"]
        case "response.output_text.delta":
            reply.text += frame["delta"]
        case "response.function_call_arguments.delta":
            reply.arguments += frame["delta"]
        case "response.output_item.added":
            _read_item(reply, frame["item"])
        case "response.completed" | "response.incomplete":
            reply.stored_as = frame["response"]["id"]
            reply.prompt_tokens = frame["response"]["usage"]["input_tokens"]
        case None:
            for item in frame["output"]:
                _read_item(reply, item)
            reply.stored_as = frame["id"]
            reply.prompt_tokens = frame["usage"]["input_tokens"]


def _read_item(reply: Reply, item: Json) -> None:
    text = "".join(part["text"] for part in item.get("content") or ())
    if item["type"] == "reasoning":
        reply.reasoning += text
    else:
        reply.text += text
    reply.call_id += item.get("call_id", "")
    reply.call_name += item.get("name", "")
    reply.arguments += item.get("arguments", "")


def _write_completion(prompt: str, sampling: Json, limit: int) -> Json:
    usage = {"include_usage": True}
    return sampling | {"prompt": prompt, "max_tokens": limit, "stream_options": usage}


def _read_completion(reply: Reply, frame: Json) -> None:
    reply.text += "".join(choice["text"] for choice in frame["choices"])
    if frame.get("usage"):
        reply.prompt_tokens = frame["usage"]["prompt_tokens"]


def _write_generate(prompt: str, sampling: Json, limit: int) -> Json:
    return {"prompt": prompt, "raw": True, "options": sampling | {"num_predict": limit}}


def _read_generate(reply: Reply, frame: Json) -> None:
    reply.text += frame["response"]
    reply.prompt_tokens = frame.get("prompt_eval_count")


CHAT_APIS = (
    Api("/v1/chat/completions", _write_chat, _read_chat),
    Api("/v1/responses", _write_responses, _read_responses),
    Api("/v1/messages", _write_anthropic, _read_anthropic),
    Api("/api/chat", _write_ollama, _read_ollama),
)
TEXT_APIS = (
    Api("/v1/completions", _write_completion, _read_completion),
    Api("/api/generate", _write_generate, _read_generate),
)
