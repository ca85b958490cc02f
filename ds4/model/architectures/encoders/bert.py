"""BERT, RoBERTa and XLM-R, which differ only in their first position and their weights' names."""

import re
from typing import Any

import mlx.core as mx
from mlx import nn

from ds4.errors import ModelError
from ds4.model.architectures.encoders.network import Network, Packed, is_classifier
from ds4.model.architectures.gelu_mlp import USES_TANH, GeluFeedForward

MODEL_TYPES = ("bert", "roberta", "xlm-roberta")

_RENAMES = {
    r"^(bert|roberta)\.": "",
    r"^encoder\.layer\.": "layers.",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "attention_output",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"intermediate\.dense": "mlp.up_proj",
    r"output\.dense": "mlp.down_proj",
    r"output\.LayerNorm": "mlp_norm",
    r"^embeddings\.LayerNorm": "norm",
    r"^embeddings\.": "",
    r"^(pooler|classifier)\.dense": "pooler",
    r"^classifier\.out_proj": "classifier",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}


class _Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        self.heads = config["num_attention_heads"]
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.attention_output = nn.Linear(width, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        tanh = USES_TANH[config["hidden_act"]]
        self.mlp = GeluFeedForward(width, config["intermediate_size"], tanh=tanh)

    def __call__(self, x: mx.array, batch: Packed) -> mx.array:
        projections = self.query, self.key, self.value
        q, k, v = (project(x).reshape(len(x), self.heads, -1) for project in projections)
        attended = batch.ops.attend_whole(q, k, v, batch.lengths, q.shape[2] ** -0.5)
        x = self.attention_norm(x + self.attention_output(attended.flatten(1)))
        normed: mx.array = self.mlp_norm(x + self.mlp(x))
        return normed


class Bert(Network):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        config = {"layer_norm_eps": 1e-12, "position_embedding_type": "absolute", **config}
        for key, known in (("hidden_act", USES_TANH), ("position_embedding_type", ["absolute"])):
            if config[key] not in known:
                raise ModelError(f"config.json has {key} {config[key]!r}, which ds4 cannot run")
        width, positions = config["hidden_size"], config["max_position_embeddings"]
        self.first_position = 0
        if config["model_type"] != "bert":
            self.first_position = config.get("pad_token_id", 1) + 1
        self.max_positions = positions - self.first_position
        self.word_embeddings = nn.Embedding(config["vocab_size"], width)
        self.position_embeddings = nn.Embedding(positions, width)
        self.token_type_embeddings = nn.Embedding(config.get("type_vocab_size", 2), width)
        self.norm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.layers = [_Layer(config) for _ in range(config["num_hidden_layers"])]
        if is_classifier(config):
            self.pooler, self.classifier = nn.Linear(width, width), nn.Linear(width, 1)

    def embed(self, batch: Packed) -> mx.array:
        x = self.word_embeddings(batch.tokens) + self.token_type_embeddings(batch.types)
        x += self.position_embeddings(batch.positions + self.first_position)
        normed: mx.array = self.norm(x)
        return normed

    def score(self, pooled: mx.array) -> mx.array:
        return self.classifier(mx.tanh(self.pooler(pooled)))

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        """Also drops what checkpoints carry besides, such as a masked-language head."""
        renamed = {}
        for name, array in weights.items():
            for old, new in _RENAMES.items():
                name = re.sub(old, new, name)
            if name.partition(".")[0] in self:
                renamed[name] = array
        return renamed
