"""The sampling settings that vendors publish, for models whose files give none."""

import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    origin: str
    """Whose settings these are, for the log."""
    plain: Mapping[str, float]
    thinking: Mapping[str, float] | None = None
    """None if a reply that thinks is sampled like any other."""
    max_tokens: int | None = None


def _set(temperature: float, top_p: float, **more: float) -> dict[str, float]:
    return {"temperature": temperature, "top_p": top_p, **more}


_QWEN3_5_PLAIN = _set(0.7, 0.8, top_k=20, presence_penalty=1.5)

# Each pattern is searched for in "MODEL_TYPE NAME", and the first that matches wins. The values
# are those for general tasks in each family's model card, or else in its generation_config.json.
_FAMILIES = {
    r"deepseek-r1": Preset("DeepSeek R1", _set(0.6, 0.95)),
    r"^qwen3_5.*qwen3\.[6-9]": Preset("Qwen3.6", _QWEN3_5_PLAIN, _set(1, 0.95, top_k=20)),
    r"^qwen3_5": Preset(
        "Qwen3.5", _QWEN3_5_PLAIN, _set(1, 0.95, top_k=20, presence_penalty=1.5), 32768
    ),
    r"^qwen[23]": Preset("Qwen", _set(0.7, 0.8, top_k=20), _set(0.6, 0.95, top_k=20)),
    r"^gemma[34]": Preset("Gemma", _set(1, 0.95, top_k=64)),
    r"^gpt_oss": Preset("gpt-oss", _set(1, 1)),
    r"^deepseek_v4": Preset("DeepSeek V4", _set(1, 1)),
    r"^deepseek_v32": Preset("DeepSeek V3.2", _set(1, 0.95)),
    r"glm-4\.5": Preset("GLM-4.5", _set(0.6, 0.95)),
    r"^glm4?_moe": Preset("GLM", _set(1, 0.95)),
    r"^minimax": Preset("MiniMax", _set(1, 0.95)),
    r"^lfm2": Preset("LFM2", _set(0.3, 1, min_p=0.15, repetition_penalty=1.05)),
    r"^smollm3": Preset("SmolLM3", _set(0.6, 0.95)),
    r"llama-?3": Preset("Llama 3", _set(0.6, 0.9)),
    r"magistral": Preset("Magistral", _set(0.7, 0.95)),
    r"mistral-small": Preset("Mistral Small", _set(0.15, 1)),
    r"mistral-nemo": Preset("Mistral Nemo", _set(0.3, 1)),
}

# These cut the tail of unlikely tokens, one of which can derail a reply.
_OTHERS = Preset("ds4", _set(0.8, 0.95, top_k=40, min_p=0.05), _set(0.6, 0.95, top_k=40))


def published_preset(model_type: str, name: str) -> Preset:
    key = f"{model_type} {name}".lower()
    return next((preset for family, preset in _FAMILIES.items() if re.search(family, key)), _OTHERS)
