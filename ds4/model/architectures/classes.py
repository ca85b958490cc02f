"""Which classes build a model: mlx-lm's, or ours. This is the hook that its loader calls."""

from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_lm.utils import _get_classes

from ds4.errors import ModelError
from ds4.model.architectures.deepseek_v4 import config as v4_config
from ds4.model.architectures.deepseek_v4 import model as v4_model
from ds4.model.architectures.encoders import bert, decoders
from ds4.model.architectures.towers import smolvlm

ENCODERS = {
    **dict.fromkeys(bert.MODEL_TYPES, bert.Bert),
    "qwen3": decoders.Qwen3,
    "gemma3_text": decoders.Gemma3,
}


def model_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """The model's class, and that of its arguments."""
    if config["model_type"] == v4_config.MODEL_TYPE:
        return v4_model.Model, v4_config.ModelArgs
    if config["model_type"] in smolvlm.MODEL_TYPES:
        return smolvlm.TextModel, smolvlm.TextArgs
    model_class, arguments_class = _get_classes(config)
    if config["model_type"] != "gpt2":
        return model_class, arguments_class

    def build(arguments: Any) -> Any:
        model = model_class(arguments)
        sanitize = model.sanitize
        model.sanitize = lambda weights: sanitize(_bare_gpt2_weights(weights))
        return model

    return build, arguments_class


def encoder_classes(config: dict[str, Any]) -> tuple[Any, Any]:
    """`model_classes` for an embedding model or a reranker, whose arguments are its config."""
    if config.get("model_type") not in ENCODERS:
        raise ModelError(
            f"ds4 embeds and reranks with the architectures {', '.join(ENCODERS)}, "
            f"and this model's is {config.get('model_type')!r}"
        )
    return ENCODERS[config["model_type"]], SimpleNamespace(from_dict=dict)


def loader_config(config: dict[str, Any]) -> dict[str, Any]:
    """The entries that mlx-lm's loader must see in place of those in config.json."""
    if config.get("model_type") != v4_config.MODEL_TYPE:
        return {}
    # This names no module, so the loader infers each module's format from its tensors. That
    # works for DeepSeek's FP4 and FP8, and for mixed conversions under any module names.
    return {"quantization": {"group_size": 32, "bits": 8}}


def _bare_gpt2_weights(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """Renames a GPT-2 that was saved with its output head, which mlx-lm does not expect."""
    return {
        name.removeprefix("transformer."): array
        for name, array in weights.items()
        if not name.endswith(("lm_head.weight", ".attn.masked_bias"))
    }
