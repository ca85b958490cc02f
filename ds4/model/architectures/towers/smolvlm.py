"""SmolVLM and Idefics3: a SigLIP tower over square tiles, in front of a Llama."""

import re
from typing import Any, ClassVar

import mlx.core as mx
from mlx import nn
from mlx_lm.models import llama

from ds4.kernels.ops import Ops
from ds4.model.architectures.towers.tower import Block, Patches, Pieces, Tower

MODEL_TYPES = ("idefics3", "smolvlm")

# A saved config leaves out the entries that equal transformers' defaults.
_TEXT_DEFAULTS = {"num_attention_heads": 32, "num_hidden_layers": 32, "rms_norm_eps": 1e-6}
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class SmolVlmTower(Tower):
    family = "smolvlm"
    prefix = r"(model\.)?(vision_model|connector)\."
    renames: ClassVar = {
        r"^(embeddings|encoder)\.|self_attn\.": "",
        r"layer_norm(\d)": r"norm\1",
        "fc1": "up_proj",
        "fc2": "down_proj",
        r"^modality_projection\.proj": "connector",
    }

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        own: dict[str, Any] = _VISION_DEFAULTS | config["vision_config"]
        width, eps = own["hidden_size"], own["layer_norm_eps"]
        self.patch_size, self.merge_size = own["patch_size"], config.get("scale_factor", 2)
        self.side = own["image_size"] // self.patch_size
        self.patch_embedding = nn.Linear(3 * self.patch_size**2, width)
        self.position_embedding = nn.Embedding(self.side**2, width)
        self.layers = [
            Block(
                width, own["num_attention_heads"], own["intermediate_size"], own["hidden_act"], eps
            )
            for _ in range(own["num_hidden_layers"])
        ]
        self.post_layernorm = nn.LayerNorm(width, eps)
        text_width = config["text_config"]["hidden_size"]
        self.connector = nn.Linear(width * self.merge_size**2, text_width, bias=False)

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        kernel = weights["patch_embedding.weight"]
        kernel = kernel if kernel.shape[-1] == 3 else mx.moveaxis(kernel, 1, -1)
        weights.pop("position_ids", None)
        return weights | {"patch_embedding.weight": kernel.flatten(1)}

    def encode(self, patches: Patches, ops: Ops) -> Pieces:
        places = mx.array(patches.down * self.side + patches.across, mx.uint32)
        x = self.patch_embedding(patches.values) + self.position_embedding(places)
        for layer in self.layers:
            x = yield from layer.run(x, ops)
        return self.connector(self.post_layernorm(x).reshape(len(x) // self.merge_size**2, -1))


class TextArgs(llama.ModelArgs):
    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Any:
        text = _TEXT_DEFAULTS | config["text_config"]
        if rope := text.get("rope_parameters"):
            text |= {"rope_theta": rope["rope_theta"], "rope_scaling": rope}
        text["tie_word_embeddings"] = config.get("tie_word_embeddings", False)
        return llama.ModelArgs.from_dict({"model_type": "llama"} | text)


class TextModel(llama.Model):
    """mlx-lm's Llama, read from among the weights of the whole model."""

    def sanitize(self, weights: dict[str, mx.array]) -> Any:
        renamed = {}
        for name, array in weights.items():
            if not re.match(SmolVlmTower.prefix, name):
                name = re.sub(r"^(model\.text_model|language_model)\.", "model.", name)
                renamed[name.replace("model.lm_head", "lm_head")] = array
        return super().sanitize(renamed)
