"""What a request gets for the settings that it leaves out."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ds4.chat.conversation import Infill, Thinking
from ds4.errors import RequestError
from ds4.service.info import ModelInfo
from ds4.service.options.checks import checked, checked_generation
from ds4.service.options.presets import Preset, published_preset
from ds4.service.requests import ChatRequest, CompletionRequest
from ds4.settings import Settings

log = logging.getLogger(__name__)

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", *_PENALTIES)


class Defaults:
    """A request wins over the flags, and the flags over the model's settings.

    The model's are those of its generation_config.json, or its vendor's if that file gives none.
    """

    def __init__(self, info: ModelInfo, generation: Mapping[str, Any], settings: Settings) -> None:
        self._info, self._settings = info, settings
        flags = {name: getattr(settings, name) for name in _SAMPLING}
        self._flags = {name: value for name, value in flags.items() if value is not None}
        self._own = _read_generation_config(generation)
        self._preset = (
            Preset("generation_config.json", {})
            if self._own
            else published_preset(info.architecture, info.name)
        )
        self._max_tokens = settings.max_tokens or self._preset.max_tokens

    def resolve(self, request: ChatRequest | CompletionRequest) -> ChatRequest | CompletionRequest:
        """The request, checked and with its defaults filled in."""
        generation = checked_generation(request.generation, self._info.vocabulary)
        thinks = False
        if isinstance(request, ChatRequest):
            thinking = self._thinking(request.chat.thinking)
            request = replace(request, chat=replace(request.chat, thinking=thinking))
            thinks = self._settings.think if thinking.enabled is None else thinking.enabled
        elif not isinstance(request.prompt, str | Infill):
            request = replace(request, prompt=checked("prompt", request.prompt) or [])
        given = {k: value for k, value in vars(generation.sampling).items() if value is not None}
        # A vendor's penalties are meant for sampled chat. Greedy or raw text is the model's own.
        greedy = (self._flags | given).get("temperature") == 0
        penalize = isinstance(request, ChatRequest) and not greedy
        values = self._sampling(thinks and self._info.thinks, penalize) | given
        if not 0 <= values.get("top_k", 0) < self._info.vocabulary:
            values["top_k"] = 0
        max_tokens = self._max_tokens if generation.max_tokens is None else generation.max_tokens
        sampling = replace(generation.sampling, **values)
        return replace(
            request, generation=replace(generation, sampling=sampling, max_tokens=max_tokens)
        )

    def describe(self) -> str:
        """What is in force, for the log."""
        parts = [_listing(self._sampling(thinks=False))]
        if self._info.thinks and self._preset.thinking:
            parts.append(f"when thinking, {_listing(self._sampling(thinks=True))}")
        if self._info.thinks and self._settings.reasoning_budget >= 0:
            parts.append(f"thoughts of at most {self._settings.reasoning_budget} tokens")
        if self._max_tokens:
            parts.append(f"replies of at most {self._max_tokens} tokens")
        origin = self._preset.origin if self._own else f"{self._preset.origin}'s defaults"
        return f"{'; '.join(parts)} (from {'the flags and ' if self._flags else ''}{origin})"

    def _sampling(self, thinks: bool, penalize: bool = True) -> dict[str, Any]:
        published = (thinks and self._preset.thinking) or self._preset.plain
        kept = {k: value for k, value in published.items() if penalize or k not in _PENALTIES}
        return kept | self._own | self._flags

    def _thinking(self, wanted: Thinking) -> Thinking:
        budget = self._settings.reasoning_budget
        if wanted.budget is not None or budget < 0:
            return wanted
        return replace(wanted, budget=budget) if budget else replace(wanted, enabled=False)


def _read_generation_config(generation: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for name in _SAMPLING:
        try:
            if (value := checked(name, generation.get(name))) is not None:
                values[name] = value
        except RequestError as error:
            log.warning("Ignoring a setting in generation_config.json: %s", error)
    return values | {"temperature": 0.0} if generation.get("do_sample") is False else values


def _listing(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {values[name]:g}" for name in _SAMPLING if name in values)
