"""Request bodies that are nearly right: a valid one with a few fields added, spoilt or moved."""

import copy

from hypothesis import strategies as st

from tests.server.deployment import CITY, VERDICT, WEATHER

_SAMPLING = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logit_bias": {"65": 5},
    "seed": 3,
    "ignore_eos": True,
    "min_tokens": 2,
}
_THINKING = {
    "think": "low",
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "reasoning": {"effort": "high", "max_tokens": 1, "summary": "auto"},
    "chat_template_kwargs": {"enable_thinking": False, "tone": "dry"},
}
_COMMON = {"model": "any", "stream": True}
_TOOLS = [{"type": "function", "function": WEATHER | {"strict": True}}]
_ASK = {"role": "user", "content": "Hi"}
_CALL = {"id": "c1", "function": {"name": "get_weather", "arguments": CITY}}
_HISTORY = [
    {"role": "system", "content": "Be brief"},
    _ASK,
    {"role": "assistant", "content": "", "thinking": "Hm", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Sun", "tool_call_id": "c1", "tool_name": "get_weather"},
]
_BLOCKS = [
    {"type": "thinking", "thinking": "Hm"},
    {"type": "tool_use", "id": "c1", "name": "get_weather", "input": CITY},
]
_RETURNED = [
    {"type": "document", "title": "T", "source": {"type": "content", "content": "Sun"}},
    {"type": "image", "source": {"type": "url", "url": "x"}},
    {"type": "tool_reference", "tool_name": "get_weather"},
]
_RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": _RETURNED, "is_error": True}
_GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "a" /b+/'}
_LOOSE = {"type": "object", "propertyNames": {"enum": ["a"]}, "not": {"format": "url"}}
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "c1", "name": "get_weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c1", "output": "Sun"},
    {"type": "custom_tool_call", "call_id": "c2", "name": "patch", "namespace": "n", "input": "x"},
    {"type": "custom_tool_call_output", "call_id": "c2", "output": "Done"},
    {"type": "shell_call", "call_id": "c3", "action": {"commands": ["ls"]}},
    {"type": "shell_call_output", "call_id": "c3", "output": [{"outcome": {"type": "timeout"}}]},
]
_CHOICES = {"n": 2, "stop": ["yo"], "max_tokens": 3, "stream_options": {"include_usage": True}}
_OLLAMA = {
    "options": _SAMPLING | {"num_predict": 3, "stop": ["yo"]},
    "format": VERDICT,
    "logprobs": True,
    "top_logprobs": 2,
}
_MESSAGES = (
    {
        "messages": [
            _ASK,
            {"role": "assistant", "content": _BLOCKS},
            {"role": "user", "content": [_RESULT, {"type": "text", "text": "And?"}]},
        ],
        "tools": [{"name": "get_weather", "input_schema": WEATHER["parameters"], "strict": True}],
    },
    {
        **_SAMPLING,
        "system": [{"type": "text", "text": "Be brief"}],
        "max_tokens": 3,
        "stop_sequences": ["yo"],
        "tool_choice": {"type": "tool", "name": "get_weather", "disable_parallel_tool_use": True},
        "output_config": {"format": {"type": "json_schema", "schema": VERDICT}, "effort": "low"},
    },
)
ROUTES = {
    "/v1/chat/completions": (
        {"messages": _HISTORY, "tools": _TOOLS},
        {
            **_SAMPLING,
            **_CHOICES,
            "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
            "parallel_tool_calls": False,
            "response_format": {"type": "json_schema", "json_schema": {"schema": VERDICT}},
            "logprobs": True,
            "continue_final_message": False,
        },
    ),
    "/v1/completions": (
        {"prompt": ["Hi", "Ho"]},
        {**_SAMPLING, **_CHOICES, "prompt": [[72, 105]], "echo": True, "logprobs": 2},
    ),
    "/v1/responses": (
        {
            "input": _ITEMS,
            "tools": [
                {"type": "function", **WEATHER},
                {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "patch"}]},
            ],
        },
        {
            **_SAMPLING,
            "tools": [{"type": "custom", "name": "g", "format": _GRAMMAR}, {"type": "apply_patch"}],
            "instructions": "Be brief",
            "max_output_tokens": 3,
            "tool_choice": {"type": "custom", "name": "patch", "namespace": "n"},
            "text": {"format": {"type": "json_schema", "schema": _LOOSE}},
            "top_logprobs": 2,
            "metadata": {"a": "b"},
            "store": False,
            "truncation": "auto",
        },
    ),
    "/v1/responses/input_tokens": ({"input": _ITEMS}, {"tools": [{"type": "shell"}]}),
    "/v1/messages": _MESSAGES,
    "/v1/messages/count_tokens": _MESSAGES,
    "/api/chat": ({"messages": _HISTORY, "tools": _TOOLS}, _OLLAMA | {"stream": False}),
    "/api/generate": (
        {"prompt": "Hi"},
        _OLLAMA | {"system": "Be brief", "raw": True, "context": [72]},
    ),
    "/tokenize": ({"content": "Hi"}, {"with_pieces": True, "parse_special": False}),
    "/detokenize": ({"tokens": [72, 105]}, {}),
    "/apply-template": ({"messages": _HISTORY}, {"tools": _TOOLS}),
}
"""A valid body for each route, and the fields that it may have besides."""

_NUMBERS = [
    0,
    1,
    -1,
    2,
    20,
    100,
    -100,
    1e-6,
    1e-45,
    5e-324,
    1e308,
    2**31,
    2**63,
    2**64 - 1,
    10**400,
]
_WORDS = [
    *("", " ", "\n", "\0", "\ud800", "é\U0001f600", "\ue000", '"', "\\", "{", "[]", "null", "NaN"),
    *("<think>", "</think>", "<tool_call>", "<|im_end|>", "{{ 1 }}", '{"a": NaN}', '"\\ud800"'),
    *("user", "assistant", "tool", "system", "required", "none", "any", "json_object", "text"),
    *("item_reference", "allowed_tools", "array", "object", "integer", "#", "²", "-1", "9" * 5000),
]
_KEYS = ["type", "$ref", "enum", "items", "anyOf", "pattern", "required", "properties", "name"]
_KEYS += ["messages", "tools", "self", "add_generation_prompt", "bos_token", "prompt_opens"]
_TEXT = st.sampled_from(_WORDS) | st.text(max_size=8)
_NUMBER = st.sampled_from(_NUMBERS) | st.floats()
_ANY = st.sampled_from([None, True, False, [], {}, [None], [[]], [{}]]) | _TEXT | _NUMBER


def _places(value):
    """Every container within it, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def near_valid(draw, path):
    base, optional = ROUTES[path]
    optional = _COMMON | _THINKING | optional
    names = draw(st.lists(st.sampled_from(list(optional)), max_size=5))
    body = copy.deepcopy(base | {name: optional[name] for name in names})
    for _ in range(draw(st.integers(1, 3))):
        if places := list(_places(body)):
            _spoil(draw, *draw(st.sampled_from(places)), places)
    return body


def _spoil(draw, holder, key, places):
    value = holder[key]
    match draw(st.sampled_from(["alike", "alike", "alike", "drop", "any", "move"])), value:
        case "alike", bool():
            holder[key] = not value
        case "alike", str():
            holder[key] = draw(_TEXT)
        case "alike", int() | float():
            holder[key] = draw(_NUMBER)
        case "alike", list():
            holder[key] = copy.deepcopy(draw(st.permutations(value + value[-1:])))
        case "alike", dict():
            value[draw(st.sampled_from(_KEYS) | _TEXT)] = copy.deepcopy(draw(_ANY))
        case "drop", _:
            del holder[key]
        case "move", _:
            other, at = draw(st.sampled_from(places))
            holder[key] = copy.deepcopy(other[at])
        case _:
            holder[key] = copy.deepcopy(draw(_ANY))
