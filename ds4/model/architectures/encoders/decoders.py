"""Qwen3-Embedding, Qwen3-Reranker and EmbeddingGemma, from mlx-lm's blocks."""

from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import gemma3_text, qwen3

from ds4.model.architectures.encoders.network import Network, Packed, is_classifier
from ds4.model.architectures.gelu_mlp import GeluFeedForward
from ds4.model.patching import intercept


class _Decoder(Network):
    """Hidden states are [tokens, 1, width], so that each token takes its own RoPE offset."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.max_positions = config["max_position_embeddings"]
        self.embed_tokens = nn.Embedding(config["vocab_size"], config["hidden_size"])
        self.causal = config.get("is_causal", not config.get("use_bidirectional_attention"))
        if is_classifier(config):
            self.classifier = nn.Linear(config["hidden_size"], 1, bias=False)

    def embed(self, batch: Packed) -> mx.array:
        x: mx.array = self.embed_tokens(batch.tokens[:, None])
        return x

    def finish(self, x: mx.array) -> mx.array:
        return mx.flatten(self.norm(x), 1)

    def score(self, pooled: mx.array) -> mx.array:
        return self.classifier(pooled)

    def score_by_answer(self, yes: int, no: int | None) -> None:
        """Replaces the output head by one row, which gives the logit of `yes` less that of `no`."""
        head = self.pop("lm_head", self.embed_tokens)
        rows = head(mx.array([yes] if no is None else [yes, no])).astype(mx.float32)
        self.classifier = nn.Linear(rows.shape[1], 1, bias=False)
        self.classifier.weight = rows if no is None else rows[:1] - rows[1:]

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        renamed = {
            name.removeprefix("model.").replace("score.", "classifier."): array
            for name, array in weights.items()
        }
        if "lm_head.weight" in renamed:
            # Only two of its rows are ever wanted, so it is loaded as a table.
            self.lm_head = nn.Embedding(*self.embed_tokens.weight.shape)
        return {name: array for name, array in renamed.items() if name.partition(".")[0] in self}


class Qwen3(_Decoder):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        arguments = qwen3.ModelArgs.from_dict(config)
        self.layers = [
            qwen3.TransformerBlock(arguments) for _ in range(arguments.num_hidden_layers)
        ]
        self.norm = nn.RMSNorm(arguments.hidden_size, arguments.rms_norm_eps)
        for layer in self.layers:
            intercept(layer.self_attn, partial(_attend, self.causal, None))


class Gemma3(_Decoder):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        arguments = gemma3_text.ModelArgs.from_dict(config | _gemma_rope(config))
        width, window = arguments.hidden_size, arguments.sliding_window
        period = arguments.sliding_window_pattern
        kinds = config.get("layer_types") or [
            "sliding_attention" if (index + 1) % period else "full_attention"
            for index in range(arguments.num_hidden_layers)
        ]
        # mlx-lm tells a layer's kind from its index, which this makes 0 if it slides and else 1.
        arguments.sliding_window_pattern = 2
        self.layers = []
        for kind in kinds:
            slides = kind == "sliding_attention"
            layer = gemma3_text.TransformerBlock(arguments, 0 if slides else 1)
            mlp: Any = GeluFeedForward(width, arguments.intermediate_size, tanh=True, gated=True)
            layer.mlp = mlp
            # A window that looks both ways is centred on its token.
            reach = window - 1 if self.causal else window // 2
            intercept(layer.self_attn, partial(_attend, self.causal, reach if slides else None))
            self.layers.append(layer)
        self.norm = gemma3_text.RMSNorm(width, arguments.rms_norm_eps)

    def embed(self, batch: Packed) -> mx.array:
        x = super().embed(batch)
        return x * mx.array(x.shape[-1] ** 0.5, x.dtype)


def _gemma_rope(config: dict[str, Any]) -> dict[str, Any]:
    """The entries that mlx-lm reads, from the form in which transformers 5 saves them."""
    if not (rope := config.get("rope_parameters")):
        return {}
    return {
        "rope_theta": rope["full_attention"]["rope_theta"],
        "rope_scaling": rope["full_attention"],
        "rope_local_base_freq": rope["sliding_attention"]["rope_theta"],
    }


def _attend(
    causal: bool, reach: int | None, _stock: Any, own: Any, x: mx.array, batch: Packed, _cache: None
) -> mx.array:
    """Takes the place of a block's attention. The block passes the batch on as its mask."""
    rows = len(x)
    queries = own.q_norm(own.q_proj(x).reshape(rows, own.n_heads, 1, -1))
    keys = own.k_norm(own.k_proj(x).reshape(rows, own.n_kv_heads, 1, -1))
    q, k = (own.rope(heads, offset=batch.positions).squeeze(2) for heads in (queries, keys))
    v = own.v_proj(x).reshape(k.shape)
    attended = batch.ops.attend_whole(q, k, v, batch.lengths, own.scale, causal=causal, reach=reach)
    output: mx.array = own.o_proj(attended.reshape(rows, 1, -1))
    return output
