"""Reads the thinking switches of a request, in each spelling that clients use."""

from collections.abc import Iterator, Mapping
from typing import Any, cast, get_args

from ds4.chat.conversation import Effort, Thinking
from ds4.errors import RequestError

_SWITCHES = (
    "chat_template_kwargs.enable_thinking",
    "chat_template_kwargs.thinking",
    "enable_thinking",
    "reasoning.enabled",
)
_EFFORTS = (
    "chat_template_kwargs.reasoning_effort",
    "reasoning_effort",
    "reasoning.effort",
    "output_config.effort",
)
_BUDGETS = (
    "thinking.budget_tokens",
    "thinking_budget",
    "thinking_token_budget",
    "reasoning_budget_tokens",
    "reasoning.max_tokens",
)
_TYPES = {"enabled": True, "adaptive": True, "disabled": False}
_MODELS = {"deepseek-chat": False, "deepseek-reasoner": True}
_NO_EFFORT = ("none", "off")


def read_thinking(body: Mapping[str, Any]) -> Thinking:
    """A zero budget beats a switch, which beats an effort or a budget, which beat a model name."""
    switches = list(_switches(body))
    efforts = list(_efforts(body))
    budgets = [_budget(value, field) for field, value in _present(body, _BUDGETS)]

    wishes = [False] if budgets[:1] == [0] else []
    wishes += switches
    # Anthropic's effort is about the whole reply, and is sent with thinking off too.
    wishes += [value not in _NO_EFFORT for field, value in efforts if field != _EFFORTS[-1]]
    wishes += [True for budget in budgets if budget > 0]
    if isinstance(model := body.get("model"), str) and model in _MODELS:
        wishes.append(_MODELS[model])
    return Thinking(
        enabled=next(iter(wishes), None),
        effort=next((cast(Effort, value) for _, value in efforts if value not in _NO_EFFORT), None),
        budget=budgets[0] if budgets and budgets[0] > 0 else None,
    )


def _switches(body: Mapping[str, Any]) -> Iterator[bool]:
    for field, value in _present(body, _SWITCHES):
        if not isinstance(value, bool):
            raise RequestError(f"{field} must be true or false", field)
        yield value
    for field in ("think", "thinking"):
        if isinstance(body.get(field), bool):
            yield body[field]
    for field, value in _present(body, ("thinking.type",)):
        if not isinstance(value, str) or value not in _TYPES:
            raise RequestError(f"{field} must be one of {', '.join(_TYPES)}", field)
        yield _TYPES[value]


def _efforts(body: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    known = (*_NO_EFFORT, *get_args(Effort))
    for field, value in _present(body, ("think", *_EFFORTS)):
        if field == "think" and isinstance(value, bool):
            continue
        if value not in known:
            also = "true, false, " if field == "think" else ""
            raise RequestError(f"{field} must be one of {also}{', '.join(known)}", field)
        yield field, value


def _budget(value: object, field: str) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < -1:
        raise RequestError(f"{field} must be a number of tokens, or -1 for no limit", field)
    return value


def _present(body: Mapping[str, Any], fields: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for field in fields:
        outer, _, inner = field.partition(".")
        value = body.get(outer)
        if inner and value is not None:
            if outer == "thinking" and isinstance(value, bool):
                continue
            if not isinstance(value, Mapping):
                raise RequestError(f"{outer} must be an object", outer)
            value = value.get(inner)
        if value is not None:
            yield field, value
