import pytest

from ds4.chat.conversation import Thinking
from ds4.chat.switches import read_thinking
from ds4.errors import RequestError

ON, OFF = Thinking(True), Thinking(False)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"model": "anything", "thinking": None, "reasoning": None}, Thinking()),
        ({"enable_thinking": False}, OFF),
        ({"think": True}, ON),
        ({"thinking": False}, OFF),
        ({"thinking": {"type": "enabled"}}, ON),
        ({"thinking": {"type": "adaptive"}}, ON),
        ({"thinking": {"type": "disabled"}}, OFF),
        ({"reasoning": {"enabled": False}}, OFF),
        ({"chat_template_kwargs": {"enable_thinking": False}}, OFF),
        ({"chat_template_kwargs": {"thinking": True}}, ON),
        ({"model": "deepseek-chat"}, OFF),
        ({"model": "deepseek-reasoner"}, ON),
        ({"model": "deepseek-chat", "think": True}, ON),
        ({"reasoning_effort": "none"}, OFF),
        ({"reasoning": {"effort": "off"}}, OFF),
        ({"reasoning_effort": "xhigh"}, Thinking(True, "xhigh")),
        ({"think": "low"}, Thinking(True, "low")),
        ({"output_config": {"effort": "max"}}, Thinking(None, "max")),
        ({"reasoning_effort": "high", "enable_thinking": False}, Thinking(False, "high")),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, Thinking(True, budget=9)),
        ({"thinking_budget": 9.0}, Thinking(True, budget=9)),
        ({"thinking_token_budget": 9}, Thinking(True, budget=9)),
        ({"reasoning_budget_tokens": -1}, Thinking()),
        ({"reasoning": {"max_tokens": 0}, "think": True}, OFF),
    ],
)
def test_every_spelling(body, expected):
    assert read_thinking(body) == expected


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"enable_thinking": "no"}, "enable_thinking"),
        ({"think": 1}, "think"),
        ({"thinking": "on"}, "thinking"),
        ({"thinking": {"type": ["enabled"]}}, "thinking.type"),
        ({"reasoning": []}, "reasoning"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
        ({"reasoning_effort": {}}, "reasoning_effort"),
        ({"thinking_budget": True}, "thinking_budget"),
        ({"thinking_budget": -2}, "thinking_budget"),
        ({"thinking_budget": float("nan")}, "thinking_budget"),
        ({"chat_template_kwargs": {"thinking": 0}}, "chat_template_kwargs.thinking"),
    ],
)
def test_a_wrong_value_names_its_field(body, field):
    with pytest.raises(RequestError, match=field) as raised:
        read_thinking(body)
    assert raised.value.field == field
