"""From the layouts in which MTP heads are published to the one that `MtpHead` has."""

import re
from collections import defaultdict

import mlx.core as mx

Weights = dict[str, mx.array]

_IN_MODEL = re.compile(r"(?:^|\.)mtp\.(.+)")
_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(.+)")
_ALL_EXPERTS = re.compile(r"(.+)\.experts\.(gate_up_proj|down_proj)(?:_(scales|biases))?")


def within_model(weights: Weights) -> Weights:
    """The head's share of a whole model's weights, if it has any."""
    return {found[1]: array for name, array in weights.items() if (found := _IN_MODEL.search(name))}


def convert(weights: Weights, original: bool) -> Weights:
    """`original`: whether the files say that they are not a conversion for MLX."""
    # Qwen stores a norm's gain less 1, and some converters leave a head so. This norm tells:
    # its gains are all below 1.
    telling = weights.get("pre_fc_norm_embedding.weight")
    if original or (telling is not None and bool(telling.mean() < 0)):
        weights = {
            name: array.astype(mx.float32) + 1 if _is_gain(name) else array
            for name, array in weights.items()
        }
    return _stack_experts(weights)


def _is_gain(name: str) -> bool:
    return "norm" in name and name.endswith(".weight")


def _stack_experts(weights: Weights) -> Weights:
    stacked: Weights = {}
    loose: dict[str, dict[int, mx.array]] = defaultdict(dict)
    for name, array in weights.items():
        if found := _ONE_EXPERT.fullmatch(name):
            loose[f"{found[1]}.switch_mlp.{found[3]}"][int(found[2])] = array
        elif found := _ALL_EXPERTS.fullmatch(name):
            projections = found[2].removesuffix("_proj").split("_")
            parts = mx.split(array, len(projections), axis=-2)
            for projection, part in zip(projections, parts, strict=True):
                name = f"{found[1]}.switch_mlp.{projection}_proj.{found[3] or 'weight'}"
                stacked[name] = mx.contiguous(part)
        else:
            stacked[name] = array
    for name, experts in loose.items():
        stacked[name] = mx.stack([experts[number] for number in sorted(experts)])
    return stacked
