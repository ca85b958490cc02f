"""The whole model, with the methods that mlx-lm expects of one."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models.cache import CacheList
from mlx_lm.models.deepseek_v41 import HyperConnection
from mlx_lm.models.pipeline import PipelineMixin

from ds4.model.architectures.deepseek_v4.attention import Attention, Layout
from ds4.model.architectures.deepseek_v4.config import MODEL_TYPE, LayerPlan, ModelArgs
from ds4.model.architectures.deepseek_v4.experts import Experts
from ds4.model.architectures.deepseek_v4.streams import StreamHead, merge, spread
from ds4.model.architectures.deepseek_v4.weights import convert
from ds4.model.forward.views import LayerView


class Layer(Module):
    def __init__(self, args: ModelArgs, plan: LayerPlan) -> None:
        super().__init__()
        self.group: mx.distributed.Group | None = None
        # V4.1 weighs its streams the same way, and mlx-lm has a Metal kernel for that.
        same_sizes: Any = args
        self.attn_hc = HyperConnection(same_sizes)
        self.attn_norm = RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.attn = Attention(args, plan)
        self.ffn_hc = HyperConnection(same_sizes)
        self.ffn_norm = RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.ffn = Experts(args, plan.hashed)

    def __call__(
        self, streams: mx.array, tokens: mx.array, layout: Layout, caches: Sequence[Any]
    ) -> mx.array:
        shares, gains, flows = self.attn_hc(streams)
        output = self.attn(self.attn_norm(merge(streams, shares)), layout, caches)
        streams = spread(streams, self._whole(output), gains, flows)
        shares, gains, flows = self.ffn_hc(streams)
        output = self.ffn(self.ffn_norm(merge(streams, shares)), tokens)
        return spread(streams, self._whole(output), gains, flows)

    def _whole(self, part: mx.array) -> mx.array:
        return part if self.group is None else mx.distributed.all_sum(part, group=self.group)


class Trunk(PipelineMixin, Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.stages: mx.distributed.Group | None = None
        self.embed_tokens = Embedding(args.vocab_size, args.hidden_size)
        self.layers = [Layer(args, plan) for plan in args.plans]
        self.hc_head = StreamHead(args)
        self.norm = RMSNorm(args.hidden_size, args.rms_norm_eps)

    def pipeline(self, group: mx.distributed.Group, split: list[int] | None = None) -> None:
        """Keep only this rank's layers. Rank 0 gets the last ones."""
        super().pipeline(group, split)
        self.stages = group

    def __call__(self, tokens: mx.array, cache: Sequence[Any]) -> mx.array:
        layout = _layout(tokens, cache[0])
        caches = [entry.caches if isinstance(entry, LayerView) else [entry] for entry in cache]
        streams = mx.repeat(self.embed_tokens(tokens)[:, :, None], self.args.hc_mult, axis=2)
        rank, group = self.pipeline_rank, self.stages
        # The collectives are lazy. The cluster's Lockstep runs them, in one order on every rank.
        if rank < self.pipeline_size - 1:
            streams = mx.distributed.recv_like(streams, rank + 1, group=group)
        for layer, own in zip(self.pipeline_layers, caches, strict=True):
            streams = layer(streams, tokens, layout, own)
        if rank > 0:
            streams = mx.distributed.send(streams, rank - 1, group=group)
        hidden = self.hc_head(streams)
        if group is not None:
            hidden = mx.distributed.all_gather(hidden, group=group)[: tokens.shape[0]]
        normed: mx.array = self.norm(hidden)
        return normed


class Model(Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.model_type = MODEL_TYPE
        self.model = Trunk(args)
        self.lm_head = Linear(args.hidden_size, args.vocab_size, bias=False)

    def __call__(self, tokens: mx.array, cache: Sequence[Any] | None = None) -> mx.array:
        """One sequence as [1, tokens], or several packed, with layer views for caches."""
        return self.lm_head(self.model(tokens, cache or self.make_cache()))

    @property
    def layers(self) -> list[Layer]:
        layers: list[Layer] = self.model.pipeline_layers
        return layers

    def make_cache(self) -> list[CacheList]:
        return [layer.attn.make_cache() for layer in self.layers]

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return convert(weights, self.args)

    def shard(self, group: mx.distributed.Group | None = None) -> None:
        """Split heads and experts among the ranks. Each keeps the whole cache."""
        group = group or mx.distributed.init()
        for layer in self.layers:
            layer.attn.shard(group)
            layer.ffn.shard(group)
            layer.group = group


def _layout(tokens: mx.array, cache: Any) -> Layout:
    if isinstance(cache, LayerView):
        if cache.batch.packed:
            assert isinstance(cache.offset, mx.array)
            return Layout(cache.batch.bounds, cache.offset)
        cache = cache.caches[0]
    if tokens.shape[0] != 1:
        raise ValueError("a cache holds one sequence")
    start = cache[0].offset
    return Layout([(0, tokens.size)], mx.arange(start, start + tokens.size))
