"""The multi-token prediction head of the Qwen3.5 family.

It is one attention layer. Its row at a position joins the token there with the target's final
hidden state one position before, and predicts the next token. In a draft, its own output stands
in for the hidden states that the target has not computed yet.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models import qwen3_5
from mlx_lm.models.cache import ArraysCache, KVCache

from ds4.model.architectures.heads.head import append, keys_and_values, scratch
from ds4.model.architectures.heads.target import MisfitError, Target
from ds4.model.forward.views import Batch
from ds4.model.source.source import ModelSource


class MtpHead(Module):
    def __init__(self, source: ModelSource, target: Target) -> None:
        super().__init__()
        config = source.config.get("text_config") or source.config
        if not isinstance(target.model, qwen3_5.Model):
            raise MisfitError("MTP heads draft only for the Qwen3.5 family")
        if (count := config.get("mtp_num_hidden_layers", 1)) != 1:
            raise MisfitError(f"it has {count!r} layers, and ds4 runs MTP heads of one")
        arguments = qwen3_5.TextModelArgs.from_dict(config | {"full_attention_interval": 1})
        width, eps = arguments.hidden_size, arguments.rms_norm_eps
        target.check(
            width=width, vocabulary=arguments.vocab_size, depth=arguments.num_hidden_layers
        )
        self.pre_fc_norm_embedding = RMSNorm(width, eps)
        self.pre_fc_norm_hidden = RMSNorm(width, eps)
        self.fc = Linear(2 * width, width, bias=False)
        self.layers = [qwen3_5.DecoderLayer(arguments, 0)]
        self.norm = RMSNorm(width, eps)
        self.source = source
        self.target = target
        self.taps = range(target.depth - 1, target.depth)

    def make_cache(self) -> list[Any]:
        """Its keys and values, and the target's latest hidden state."""
        return [KVCache(), ArraysCache(1)]

    def fill(self, batch: Batch, tokens: mx.array, tapped: list[mx.array]) -> None:
        hidden = self.target.trunk.norm(tapped[0])
        before = []
        for span, own in zip(batch.spans, batch.split(hidden, 1), strict=True):
            _, latest = span.cache.head_layers
            start = mx.zeros_like(own[:, :1]) if latest[0] is None else latest[0]
            before.append(mx.concatenate([start, own[:, :-1]], axis=1) if len(span) > 1 else start)
            # A slice would keep the whole pass alive.
            states = [
                (mx.contiguous(own[:, stop - 1 : stop]),)
                for stop in sorted({*span.stops, len(span)})
            ]
            (latest[0],) = states[-1]
            batch.captured[id(latest)] = list(states)
        layer = self.layers[0]
        embedded = batch.images.embeddings if batch.images else self._embed(tokens)
        assert embedded is not None
        normed = layer.input_layernorm(self._join(embedded, batch.join(before)))
        attention = layer.self_attn
        keys, values = keys_and_values(attention, attention.rope, normed, batch.rope_offset)
        append(batch, 0, batch.turn(keys), values)

    def draft(
        self,
        cache: list[Any],
        token: int,
        depth: int,
        pick: Callable[[int, mx.array], mx.array],
        shift: int = 0,
    ) -> mx.array:
        """The tokens after `token`, which follows those in the cache.

        `pick` is given the count of tokens drafted and [1, vocabulary] logits, and gives one.
        `shift` is what earlier images add to the rotary positions.
        """
        rows, latest = cache
        hidden, chain = latest[0], [mx.array([token], mx.uint32)]
        # Row 0 is skipped. No hidden state precedes it, and it only aligns rows with positions.
        with scratch(rows, first=1, shift=shift) as spare:
            for step in range(depth):
                joined = self._join(self._embed(chain[-1][None]), hidden)
                hidden = self.norm(self.layers[0](joined, None, spare))
                chain.append(pick(step, self.target.project(hidden)[0]))
        return mx.concatenate(chain[1:])

    def _embed(self, tokens: mx.array) -> mx.array:
        embedded: mx.array = self.target.trunk.embed_tokens(tokens)
        return embedded

    def _join(self, embedded: mx.array, hidden: mx.array) -> mx.array:
        embedded = self.pre_fc_norm_embedding(embedded)
        return self.fc(mx.concatenate([embedded, self.pre_fc_norm_hidden(hidden)], axis=-1))
