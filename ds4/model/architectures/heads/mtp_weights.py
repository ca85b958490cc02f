"""Converts each layout in which MTP heads are published to the parameters of `MtpHead`."""

import re
from collections.abc import Iterator

import mlx.core as mx

from ds4.model.architectures.experts import Weights, stack_experts

_IN_MODEL = re.compile(r"(?:^|\.)mtp\.(.+)")
_ALL_EXPERTS = re.compile(r"(.+)\.experts\.(gate_up_proj|down_proj)(?:_(scales|biases))?")


def within_model(weights: Weights) -> Weights:
    """The head's share of a whole model's weights, if it has any."""
    return {found[1]: array for name, array in weights.items() if (found := _IN_MODEL.search(name))}


def convert(weights: Weights, original: bool) -> Weights:
    """`original`: whether the files say that they are not a conversion for MLX."""
    # Qwen stores each norm's gain minus 1, and some converters do not add it back in the head.
    # This norm's true gains are all below 1, so a negative mean shows that they did not.
    gains = weights.get("pre_fc_norm_embedding.weight")
    if original or (gains is not None and bool(gains.mean() < 0)):
        weights = {
            name: array.astype(mx.float32) + 1 if _is_gain(name) else array
            for name, array in weights.items()
        }
    return stack_experts(dict(_split_fused_experts(weights)))


def _is_gain(name: str) -> bool:
    return "norm" in name and name.endswith(".weight")


def _split_fused_experts(weights: Weights) -> Iterator[tuple[str, mx.array]]:
    for name, array in weights.items():
        if found := _ALL_EXPERTS.fullmatch(name):
            projections = found[2].removesuffix("_proj").split("_")
            parts = mx.split(array, len(projections), axis=-2)
            for projection, part in zip(projections, parts, strict=True):
                name = f"{found[1]}.switch_mlp.{projection}_proj.{found[3] or 'weight'}"
                yield name, mx.contiguous(part)
        else:
            yield name, array
