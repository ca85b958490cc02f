"""Cuts a model down to one rank's share, before its weights are read."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from ds4.errors import ModelError
from ds4.model.loading import load_module
from ds4.model.patching import intercept
from ds4.model.source.source import ModelSource
from ds4.settings import Parallel

_REFUSE_EXTRA_CACHE = ("deepseek_v4", "deepseek_v41")


class _IndivisibleError(Exception):
    """Why a model cannot be cut in one way, as a clause in which "it" is the model."""


def choose_way(source: ModelSource, group: mx.distributed.Group, wanted: Parallel) -> Parallel:
    """The first way that `wanted` allows and the model supports. Reads no weights."""
    reasons = []
    for way, cut in CUTS.items():
        if wanted in (way, "auto"):
            try:
                cut(load_module(source), group)
                return way
            except _IndivisibleError as error:
                reasons.append(f"by {way}, as {error}")
            except (ValueError, AssertionError) as error:
                reasons.append(f"by {way}, as its sizes do not allow it ({error})")
    raise ModelError(
        f"{source.name} cannot be split among {group.size()} ranks {', nor '.join(reasons)}"
    )


def _cut_tensors(model: Any, group: mx.distributed.Group) -> None:
    if not hasattr(model, "shard"):
        raise _IndivisibleError("its architecture has no tensor parallelism")
    counts = [
        (module, name, count)
        for module in model.modules()
        for name, count in vars(module).items()
        if "heads" in name and isinstance(count, int)
    ]
    model.shard(group)
    # mlx-lm silently rounds a head count down. A KV head that all ranks repeat is fine.
    for module, name, whole in counts:
        own = getattr(module, name)
        repeated = own == 1 and group.size() % whole == 0
        if own != whole and own * group.size() != whole and not repeated:
            raise _IndivisibleError(f"its heads do not divide ({name} is {whole})")


def _cut_layers(model: Any, group: mx.distributed.Group) -> None:
    trunk: Any = getattr(model, "model", None)
    if not hasattr(trunk, "pipeline"):
        raise _IndivisibleError("its architecture has no pipeline")
    if len(model.layers) < group.size():
        raise _IndivisibleError(f"it has too few layers ({len(model.layers)})")
    trunk.pipeline(group)
    if group.rank() > 0 and model.model_type not in _REFUSE_EXTRA_CACHE:
        intercept(model, _without_tied_send)


def _without_tied_send(stock: Callable[..., Any], model: Any, tokens: Any, cache: Any) -> Any:
    """Ends the cache list with None, so that mlx-lm does not tie its send to the last keys.

    Layer views and quantized caches have no `keys`, and Lockstep runs the send in any case.
    """
    return stock(model, tokens, cache=[*cache, None])


CUTS: dict[Parallel, Callable[[Any, mx.distributed.Group], None]] = {
    "tensor": _cut_tensors,
    "pipeline": _cut_layers,
}
