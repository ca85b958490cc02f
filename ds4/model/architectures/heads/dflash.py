"""z-lab's DFlash drafters, versions 1 and 2.

One pass turns a block, the last token and then mask tokens, into a guess for every masked place.
Each layer attends to the block and to its own keys and values of the context. Those come
straight from a few of the target's layers, so the context never runs through the drafter.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models.cache import KVCache
from mlx_lm.models.qwen3 import MLP, Attention

from ds4.model.architectures.heads.dflash_config import DFlashConfig
from ds4.model.architectures.heads.head import append, keys_and_values, scratch
from ds4.model.architectures.heads.target import UNREADABLE, MisfitError, Target
from ds4.model.forward.views import Batch
from ds4.model.source.source import ModelSource


class DFlashHead(Module):
    def __init__(self, source: ModelSource, target: Target) -> None:
        super().__init__()
        config = DFlashConfig.read(source.config)
        width = config.hidden_size
        target.check(width=width, vocabulary=config.vocab_size, depth=config.num_target_layers)
        self.fc = Linear(len(config.target_layer_ids) * width, width, bias=False)
        self.hidden_norm = RMSNorm(width, config.rms_norm_eps)
        self.layers = [_Layer(config, window) for window in config.windows()]
        self.norm = RMSNorm(width, config.rms_norm_eps)
        self.candidate_selector = Selector(config) if config.selector_rank else None
        self.config = config
        self.source = source
        self.target = target

    @property
    def taps(self) -> list[int]:
        return self.config.target_layer_ids

    def make_cache(self) -> list[Any]:
        # Sliding layers keep all rows too. With a ring buffer here, even a target that has only
        # full attention could neither verify draft trees nor resume at any position.
        return [KVCache() for _ in self.layers]

    def fill(self, batch: Batch, tokens: mx.array, tapped: list[mx.array]) -> None:
        if tapped[0].shape != (*tokens.shape, self.target.width):
            raise MisfitError(UNREADABLE)
        context = self.hidden_norm(self.fc(mx.concatenate(tapped, axis=-1)))
        for index, layer in enumerate(self.layers):
            attention = layer.self_attn
            append(batch, index, *keys_and_values(attention, attention.rope, context, batch.offset))

    def denoise(self, cache: list[Any], token: int, depth: int) -> tuple[mx.array, mx.array]:
        """Hidden states and logits for `depth` places after `token`, which follows the cache."""
        config, trunk = self.config, self.target.trunk
        # Even a short draft runs the whole block, because the head was trained on whole blocks.
        block = mx.array([[token] + [config.mask_token_id] * (config.block_size - 1)])
        scale = config.input_embedding_scale * getattr(trunk, "embed_scale", 1.0)
        hidden = trunk.embed_tokens(block) * scale
        for layer, own in zip(self.layers, cache, strict=True):
            hidden = layer(hidden, own)
        hidden = self.norm(hidden[0, 1 : 1 + depth])
        logits = self.target.project(hidden)
        if config.output_multiplier != 1:
            logits = logits * config.output_multiplier
        if cap := config.final_logit_softcapping:
            logits = cap * mx.tanh(logits / cap)
        return hidden, logits


class Selector(Module):
    """DFlash 2's correction to a place's logits for the token chosen before it."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.predecessor_codebook = Embedding(config.vocab_size, config.selector_rank)
        self.successor_codebook = Embedding(config.vocab_size, config.selector_rank)
        self.hidden_projection = Linear(config.hidden_size, config.selector_rank, bias=False)
        self.width = config.selector_top_k
        """How many of a place's best tokens it chooses among."""

    def __call__(self, hidden: mx.array, token: int, shortlists: mx.array) -> mx.array:
        """Scores as [place, candidate before it, candidate at it]. `token` precedes place 0."""
        before = mx.concatenate([mx.full(shortlists[:1].shape, token, mx.uint32), shortlists[:-1]])
        weighted = self.predecessor_codebook(before) * self.hidden_projection(hidden)[:, None]
        return mx.matmul(weighted, self.successor_codebook(shortlists).swapaxes(1, 2))


class _Layer(Module):
    def __init__(self, config: DFlashConfig, window: int | None) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = _Attention(config, window)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size)
        self.attention_conv = _Convolutions(config) if config.conv_kernel_size else _bare
        self.mlp_conv = _Convolutions(config) if config.conv_kernel_size else _bare

    def __call__(self, block: mx.array, cache: KVCache) -> mx.array:
        normed = self.input_layernorm(block)
        block = block + self.attention_conv(lambda x: self.self_attn(x, cache), normed)
        return block + self.mlp_conv(self.mlp, self.post_attention_layernorm(block))


class _Attention(Attention):
    def __init__(self, config: Any, window: int | None) -> None:
        """`config` is a DFlashConfig, which has the sizes that Qwen3's attention reads."""
        super().__init__(config)
        self._size = config.head_dim
        self._window = window
        self._causal = window is not None if config.is_causal is None else config.is_causal

    def __call__(self, block: mx.array, cache: KVCache) -> mx.array:  # type: ignore[override]
        start = cache.offset
        first = max(0, start + 1 - self._window) if self._window else 0
        queries = self.q_norm(mx.unflatten(self.q_proj(block), -1, (-1, self._size)))
        with scratch(cache, first) as spare:
            keys, values = spare.update_and_fetch(*keys_and_values(self, self.rope, block, start))
        attended = mx.fast.scaled_dot_product_attention(
            self.rope(queries.swapaxes(1, 2), offset=start),
            keys,
            values,
            scale=self.scale,
            mask=self._mask(start - first, block.shape[1]),
        )
        return self.o_proj(attended.swapaxes(1, 2).flatten(2))

    def _mask(self, context: int, rows: int) -> mx.array | str | None:
        if self._window is None:
            return "causal" if self._causal else None
        places = mx.arange(-context, rows)
        age = mx.arange(rows)[:, None] - places
        # The window limits only the context.
        seen = (age < self._window) | (places >= 0)
        return seen & (age >= 0) if self._causal else seen


class _Convolutions(Module):
    """DFlash 2 mixes each row with the few before it, going into a sublayer and coming out."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        width, reach = config.hidden_size, config.conv_kernel_size
        self._groups = width // config.conv_group_size
        self.base_kernel = mx.zeros((2, reach, width))
        self.kernel_projection = Linear(width, 2 * reach * self._groups, bias=False)

    def __call__(self, sublayer: Callable[[mx.array], mx.array], block: mx.array) -> mx.array:
        # Each row's kernel is the fixed one plus its own term for each group of features.
        fixed = mx.unflatten(self.base_kernel, -1, (self._groups, -1))
        own = mx.unflatten(self.kernel_projection(block[0]), -1, (*fixed.shape[:-1], 1))
        kernels = (fixed + own).flatten(-2)
        return _convolve(sublayer(_convolve(block, kernels[:, 0])), kernels[:, 1])


def _convolve(block: mx.array, kernels: mx.array) -> mx.array:
    """`kernels` is [row, how far back, feature]."""
    rows, reach, _ = kernels.shape
    padded = mx.pad(block[0], [(reach - 1, 0), (0, 0)])
    sources = mx.arange(reach - 1, reach - 1 + rows)[:, None] - mx.arange(reach)
    return (padded[sources] * kernels).sum(axis=1)[None]


def _bare(sublayer: Callable[[mx.array], mx.array], block: mx.array) -> mx.array:
    return sublayer(block)
