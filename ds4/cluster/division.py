"""Cuts a model down to one rank's share, before its weights are read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.utils import get_total_parameters

from ds4.errors import ModelError
from ds4.model.fit import check_fit
from ds4.model.forward.hooks import intercept
from ds4.model.loading import LoadedModel, load_model, weight_bytes
from ds4.model.source.folder import ModelFolder
from ds4.settings import Parallel

_COUNT_THEIR_CACHES = ("deepseek_v4", "deepseek_v41")

_Cut = Callable[[Any, mx.distributed.Group], None]


class _IndivisibleError(ModelError):
    pass


def load_share(
    folder: ModelFolder, trusted: bool, memory: int, group: mx.distributed.Group, way: Parallel
) -> tuple[LoadedModel, str]:
    """Also returns the way that was taken. The parameter count is that of the whole model."""
    cuts: dict[str, _Cut] = {"tensor": _cut_tensors, "pipeline": _cut_layers}
    reasons = []
    for name, cut in cuts.items():
        if way in (name, "auto"):
            try:
                return _load(folder, trusted, memory, group, cut), name
            except _IndivisibleError as error:
                reasons.append(f"by {name}, as {error}")
    raise ModelError(
        f"{folder.name} cannot be split among {group.size()} ranks {', nor '.join(reasons)}"
    )


def _load(
    folder: ModelFolder, trusted: bool, memory: int, group: mx.distributed.Group, cut: _Cut
) -> LoadedModel:
    parameters = 0

    def divide(model: nn.Module) -> None:
        nonlocal parameters
        parameters = get_total_parameters(model)
        try:
            cut(model, group)
        except (ValueError, AssertionError) as error:
            raise _IndivisibleError(f"its sizes do not allow it ({error})") from error
        check_fit(f"a rank's share of {folder.name}", weight_bytes(model), memory)
        # A tensor is read whole before it is cut, so only one layer may be under way.
        for layer in model.layers:
            mx.eval(layer.parameters())

    return replace(load_model(folder, trusted, divide=divide), parameters=parameters)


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
    # Model files round the division down without a word. Some repeat a few KV heads instead.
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
    if group.rank() > 0 and model.model_type not in _COUNT_THEIR_CACHES:
        intercept(model, _without_tied_send)


def _without_tied_send(stock: Callable[..., Any], model: Any, tokens: Any, cache: Any) -> Any:
    """mlx-lm ties a stage's send to the keys of its last cache, unless that is None.

    Layer views and quantized caches have no keys, and Lockstep runs the send in any case.
    """
    return stock(model, tokens, cache=[*cache, None])
