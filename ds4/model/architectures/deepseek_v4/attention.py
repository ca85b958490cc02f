"""The attention half of a layer. Projections run once for all sequences, and mixing for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.distributed import shard_inplace
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models.cache import CacheList, RotatingKVCache
from mlx_lm.models.mla import MultiLinear

from ds4.model.architectures.deepseek_v4 import compression
from ds4.model.architectures.deepseek_v4.compression import Compressor, Pooling
from ds4.model.architectures.deepseek_v4.config import LayerPlan, ModelArgs
from ds4.model.architectures.deepseek_v4.mixing import Compressed, Search, attend
from ds4.model.architectures.deepseek_v4.rotation import Rotation


@dataclass(frozen=True, slots=True)
class Layout:
    """Each sequence's range of rows in a flattened pass, and each row's position."""

    bounds: Sequence[tuple[int, int]]
    positions: mx.array


class Indexer(Module):
    def __init__(self, args: ModelArgs, plan: LayerPlan) -> None:
        super().__init__()
        heads, size = args.index_n_heads, args.index_head_dim
        self.wq_b = Linear(args.q_lora_rank, heads * size, bias=False)
        self.weights_proj = Linear(args.hidden_size, heads, bias=False)
        self.compressor = Compressor(args, plan, size)

    def __call__(self, x: mx.array, latent: mx.array, layout: Layout) -> tuple[mx.array, mx.array]:
        """Queries and head weights. They only rank rows, so constant factors are left out."""
        queries = mx.unflatten(self.wq_b(latent), -1, (-1, 1, self.compressor.size))
        queries = self.compressor.rotation.apply(queries, layout.positions).squeeze(2)
        return queries, self.weights_proj(x).astype(mx.float32)[:, None]


class Attention(Module):
    def __init__(self, args: ModelArgs, plan: LayerPlan) -> None:
        super().__init__()
        self.args = args
        self.plan = plan
        width = args.num_attention_heads * args.head_dim
        rope = args.compressed_rope if plan.stride else args.window_rope
        self.rotation = Rotation(args.head_dim, args.rotated, rope)
        self.wq_a = Linear(args.hidden_size, args.q_lora_rank, bias=False)
        self.q_norm = RMSNorm(args.q_lora_rank, args.rms_norm_eps)
        self.wq_b = Linear(args.q_lora_rank, width, bias=False)
        self.wkv = Linear(args.hidden_size, args.head_dim, bias=False)
        self.kv_norm = RMSNorm(args.head_dim, args.rms_norm_eps)
        self.attn_sink = mx.zeros((args.num_attention_heads,))
        self.wo_a = MultiLinear(width // args.o_groups, args.o_lora_rank, args.o_groups)
        self.wo_b = Linear(args.o_groups * args.o_lora_rank, args.hidden_size, bias=False)
        self.pooling = None
        if plan.stride:
            self.compressor = Compressor(args, plan, args.head_dim)
            compressors = [self.compressor]
            if plan.sparse:
                self.indexer = Indexer(args, plan)
                compressors.append(self.indexer.compressor)
            self.pooling = Pooling(plan, compressors)

    def make_cache(self) -> CacheList:
        compressed = compression.make_caches(self.plan) if self.pooling else ()
        return CacheList(RotatingKVCache(self.args.sliding_window), *compressed)

    def __call__(self, x: mx.array, layout: Layout, caches: Sequence[Any]) -> mx.array:
        shape, x, size = x.shape, x.flatten(0, 1), self.args.head_dim
        latent = self.q_norm(self.wq_a(x))
        queries = mx.unflatten(self.wq_b(latent), -1, (-1, 1, size))
        queries = mx.fast.rms_norm(queries, None, self.args.rms_norm_eps) * size**-0.5
        queries = self.rotation.apply(queries, layout.positions).squeeze(2)
        rows = self.rotation.apply(self.kv_norm(self.wkv(x))[:, None, None], layout.positions)

        mixed = self._mix(x, latent, queries, rows.reshape(1, 1, -1, size), layout, caches)
        # The keys also serve as values, so the output carries their rotation, which is removed.
        mixed = self.rotation.undo(mixed[:, :, None], layout.positions)
        groups = mixed.reshape(x.shape[0], self.wo_a.weight.shape[0], -1).swapaxes(0, 1)
        return self.wo_b(self.wo_a(groups).swapaxes(0, 1).flatten(1)).reshape(shape)

    def _mix(
        self,
        x: mx.array,
        latent: mx.array,
        queries: mx.array,
        rows: mx.array,
        layout: Layout,
        caches: Sequence[Any],
    ) -> mx.array:
        projected = self.pooling.project(x) if self.pooling else ()
        lookups = self.indexer(x, latent, layout) if self.plan.sparse else ()
        sinks = self.attn_sink.astype(x.dtype)
        outputs = []
        for (start, end), cache in zip(layout.bounds, caches, strict=True):
            window, compressed = cache[0], None
            position, own = window.offset, rows[:, :, start:end]
            recent, _ = window.update_and_fetch(own, mx.zeros((1, 1, end - start, 0), x.dtype))
            if self.pooling:
                _, tail, pooled = cache.caches
                self.pooling.extend(tail, pooled, *(p[None, None, start:end] for p in projected))
                search = None
                if lookups:
                    asked, weights = (part[start:end] for part in lookups)
                    keys = pooled.values.squeeze((0, 1))
                    search = Search(asked, weights, keys, self.args.index_topk)
                compressed = Compressed(pooled.keys.squeeze((0, 1)), self.plan.stride, search)
            recent = recent.squeeze((0, 1))
            outputs.append(
                attend(queries[start:end], position, recent, window.max_size, compressed, sinks)
            )
        return mx.concatenate(outputs) if len(outputs) > 1 else outputs[0]

    def shard(self, group: mx.distributed.Group) -> None:
        """Keep whole groups of heads. The ranks' outputs then add up to the whole."""
        if self.args.o_groups % group.size():
            raise ValueError(
                f"{self.args.o_groups} groups of heads do not divide among {group.size()} ranks"
            )
        shard_inplace(self.wq_b, "all-to-sharded", group=group)
        shard_inplace(self.wo_a, lambda _path, _weight: 0, group=group)
        shard_inplace(self.wo_b, "sharded-to-all", group=group)
        self.attn_sink = mx.split(self.attn_sink, group.size())[group.rank()]
