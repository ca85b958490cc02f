"""Finds the modules that fused ops can replace, whatever their architecture.

A module is a candidate if it has the expected children and arguments. Its own code is then run on
a copy whose children are cheap stand-ins, and must compute exactly the expected formula. No large
weight is read, and the module is left unchanged.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.normalization import RMSNorm

from ds4.kernels.layers import Norm
from ds4.model.patching import call_parameters

_ATTEND = "scaled_dot_product_attention"

_PRE_NORM_LAYER = (
    "input_layernorm operator_norm",
    "self_attn linear_attn conv",
    "post_attention_layernorm ffn_norm",
    "mlp feed_forward",
)
_SANDWICH_LAYER = (
    *("input_layernorm", "self_attn", "pre_feedforward_layernorm", "mlp"),
    *("post_attention_layernorm", "post_feedforward_layernorm"),
)

_Found = TypeVar("_Found")


@dataclass(frozen=True, slots=True)
class ResidualLayer:
    """Computes `h + mlp(mlp_norm(h))`, where `h = x + mixer(mixer_norm(x), mask, cache)`."""

    mixer_norm: Norm
    mixer: Any
    mlp_norm: Norm
    mlp: Any
    output_norms: tuple[Any, ...]
    """Empty, or the modules that norm the mixer's and the MLP's outputs before they are added."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """Projects, norms and rotates heads, caches them, attends, gates, and projects again."""

    query: Any
    key: Any
    value: Any
    output: Any
    query_norm: Norm | None
    key_norm: Norm | None
    rope: Any
    head_size: int
    gated: bool
    """Whether each query head is followed by a gate, whose sigmoid scales that head's output."""
    scale: float
    namespace: dict[str, Any]
    """The globals of the module's code, where the runner rebinds the attention function."""

    def attend(self, queries: mx.array, keys: Any, values: Any, cache: Any, mask: Any) -> Any:
        attend = self.namespace[_ATTEND]
        return attend(queries, keys, values, cache=cache, scale=self.scale, mask=mask)


def _or_none(recognise: Callable[[Any], _Found | None]) -> Callable[[Any], _Found | None]:
    """Code that does anything unexpected with a stand-in raises, and so is not recognised."""

    @wraps(recognise)
    def attempt(module: Any) -> _Found | None:
        try:
            # Probing a sharded module would wait for the other ranks.
            if any(isinstance(value, mx.distributed.Group) for value in vars(module).values()):
                return None
            return recognise(module)
        except Exception:
            return None

    return attempt


@_or_none
def rms_norm(module: Any) -> Norm | None:
    """Also finds Gemma's norm, which adds 1 to its weight at every call, and adds it only once."""
    if type(module) is RMSNorm:
        return Norm(module.weight, module.eps)
    if list(module) != ["weight"] or module.weight.ndim != 1 or len(call_parameters(module)) != 1:
        return None
    # The smallest rows are those in which eps matters.
    x = _samples(module.weight.size) / 4096
    inputs = x, x.astype(module.weight.dtype)
    for weight in (module.weight, 1.0 + module.weight):
        if all(_same(module(x), mx.fast.rms_norm(x, weight, module.eps)) for x in inputs):
            return Norm(weight, module.eps)
    return None


@_or_none
def gated_mlp(module: Any) -> list[Module] | None:
    """The gate, up and down layers of a module that computes `down(silu(gate(x)) * up(x))`."""
    names = _children(module, "gate_proj w1", "up_proj w3", "down_proj w2")
    if names is None or len(call_parameters(module)) != 1:
        return None
    gate, up, down = map(_stand_in, range(3))
    probe = _with(module, zip(names, (gate, up, down), strict=True))
    x = _samples(8)
    # Under a transform, mx.compile does not start a C++ compiler for the activation.
    actual = mx.vmap(probe)(x[None])[0]
    expected = down(gate(x) * mx.sigmoid(gate(x)) * up(x))
    if not mx.allclose(actual, expected, rtol=1e-4, atol=1e-6):
        return None
    return [module[name] for name in names]


@_or_none
def residual_layer(module: Any) -> ResidualLayer | None:
    names = _children(module, *_PRE_NORM_LAYER) or _children(module, *_SANDWICH_LAYER)
    if names is None:
        return None
    children = [module[name] for name in names]
    mixer_norm, mlp_norm = rms_norm(children[0]), rms_norm(children[2])
    if not (mixer_norm and mlp_norm and _mixes(module) and _mixes(children[1])):
        return None
    first, mix, second, mlp, *after = map(_stand_in, range(len(names)))
    given = object(), object()

    def mixer(x: mx.array, mask: Any = None, cache: Any = None) -> mx.array | None:
        return mix(x) if (mask, cache) == given else None

    # Some layers clip or widen their sums only in float16, so the probe has the model's type,
    # and values whose sums overflow it.
    x = mx.clip(_samples(8), -60_000, 60_000).astype(mlp_norm.weight.dtype)
    actual = _with(module, zip(names, (first, mixer, second, mlp, *after), strict=True))(x, *given)
    after_mixer, after_mlp = after or (mx.array, mx.array)
    hidden = x + after_mixer(mix(first(x)))
    if not _same(actual, hidden + after_mlp(mlp(second(hidden)))):
        return None
    return ResidualLayer(mixer_norm, children[1], mlp_norm, children[3], tuple(children[4:]))


@_or_none
def attention(module: Any) -> Attention | None:
    parts = "q_proj", "k_proj", "v_proj", "o_proj out_proj", "rope"
    names = _children(module, *parts) or _children(
        module, *parts, "q_norm q_layernorm", "k_norm k_layernorm"
    )
    if names is None or not _mixes(module):
        return None
    query, key, value, output, rope, *own = (module[name] for name in names)
    norms = [norm for norm in map(rms_norm, own) if norm]
    if len(norms) < len(own):
        return None
    widths = [linear.weight.shape[0] for linear in (query, key, value)]
    size = norms[0].weight.size if norms else getattr(module, "head_dim", None)
    size = size or widths[0] // module.n_heads

    # The mask, the offset and the cached rows are opaque, so any use of them raises.
    mask, offset, cached = object(), object(), (object(), object())
    projected = [_stand_in(index)(_samples(width)) for index, width in enumerate(widths)]
    finish, turn, query_norm, key_norm = map(_stand_in, range(3, 7))
    seen: dict[str, Any] = {}

    def rotate(x: mx.array, offset: Any, given: Any = offset) -> mx.array | None:
        return turn(x) if offset is given else None

    def update_and_fetch(keys: mx.array, values: mx.array) -> object:
        seen.update(keys=keys, values=values)
        return cached

    def attend(queries: mx.array, *rows: Any, cache: Any, scale: float, mask: Any) -> mx.array:
        seen.update(queries=queries, scale=float(scale), passed=(rows, cache, mask))
        return queries

    stand_ins = [*(lambda _, y=y: y for y in projected), finish, rotate, query_norm, key_norm]
    cache = SimpleNamespace(offset=offset, update_and_fetch=update_and_fetch)
    call = type(module).__call__
    namespace = call.__globals__
    spied = FunctionType(call.__code__, namespace | {_ATTEND: attend}, closure=call.__closure__)
    actual = spied(_with(module, zip(names, stand_ins, strict=False)), _samples(8), mask, cache)

    queries, keys, values = (mx.unflatten(x, -1, (-1, size)) for x in projected)
    gated = queries.shape[2] == 2 * seen["queries"].shape[1]
    gates = mx.sigmoid(queries[:, :, 1::2]) if gated else 1
    queries = queries[:, :, ::2] if gated else queries
    if norms:
        queries, keys = query_norm(queries), key_norm(keys)
    queries, keys = turn(queries.swapaxes(1, 2)), turn(keys.swapaxes(1, 2))
    if not (
        seen["passed"] == (cached, cache, mask)
        and _same(seen["queries"], queries)
        and _same(seen["keys"], keys)
        and _same(seen["values"], values.swapaxes(1, 2))
        and _same(actual, finish((queries.swapaxes(1, 2) * gates).flatten(2)))
    ):
        return None
    return Attention(
        query=query,
        key=key,
        value=value,
        output=output,
        query_norm=norms[0] if norms else None,
        key_norm=norms[1] if norms else None,
        rope=rope,
        head_size=size,
        gated=gated,
        scale=seen["scale"],
        namespace=namespace,
    )


def _children(module: Module, *roles: str) -> list[str] | None:
    """The name of the child in each role, if those are all that it has. A role lists its names."""
    if len(module) != len(roles):
        return None
    names = [next((name for name in role.split() if name in module), "") for role in roles]
    return names if all(names) else None


def _mixes(module: Any) -> bool:
    return call_parameters(module)[1:] == ["mask", "cache"]


def _with(module: Module, children: Iterable[tuple[str, Any]]) -> Any:
    probe = copy.copy(module)
    dict.update(probe, children)
    return probe


def _stand_in(number: int) -> Callable[[mx.array], mx.array]:
    """No two of these commute, so a different order of children gives a different result."""
    return lambda x: x[..., ::-1] * (0.5 + number / 16) + (number + 1)


def _samples(width: int) -> mx.array:
    """[2, 3, width] values. Half are near 1, and half are large enough to meet any clamp."""
    noise = mx.random.uniform(-4, 4, (2, 3, width), key=mx.random.key(width))
    return noise * mx.array([1.0, 50_000.0])[:, None, None]


def _same(actual: mx.array, expected: mx.array) -> bool:
    return actual.dtype == expected.dtype and bool(mx.array_equal(actual, expected, equal_nan=True))
