"""Tiny models of real architectures, saved as folders that mlx-lm and ds4 open.

Use the session fixture `tiny_model`. It takes the arguments of `build_model` after the folder,
and builds each distinct model once:

    model = tiny_model("qwen3_5")
    service = start(Settings(model=str(model.path)))
    ... reasoning == model.script.thought_text, content == model.script.answer_text

    tiny_model(script=Script(endless=True))       # `script.py` lists the scripts
    tiny_model(template=MODEL_OPENS)              # `templates.py` lists the templates
    tiny_model(script=None)                       # a random head, for sampling; it never stops
    tiny_model("llama", bits=4, dtype="bfloat16", config={"max_position_embeddings": 256})

On a CPU, plain mlx-lm runs unquantized experts (qwen3_moe, gpt_oss, deepseek) only in float32.
Those folders are shared: to change files, use the fixture `model_copy`, or `build_model`.

A script holds under greedy decoding, which a scripted model's generation config asks for. Each
scripted token has a probability of only about a third, so that a wrong cache moves its
log-probability (`reference.py` has the right values). With `certain=True` the script also holds
under sampling and penalties, but only the other tokens' log-probabilities show the context.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import quantize_model
from tokenizers import Tokenizer

from ds4.model.architectures.classes import model_classes
from tests.support.architectures import tiny_config
from tests.support.script import Piece, Script, as_bytes
from tests.support.templates import PROMPT_OPENS, Template
from tests.support.vocabulary import build_tokenizer, piece_id
from tests.support.weights import layer_weights, write_random_head, write_script

_DEFAULT_SCRIPT = Script()
_GREEDY = {"do_sample": False, "temperature": 0.0}


@dataclass(frozen=True)
class TinyModel:
    path: Path
    script: Script | None
    config: dict
    tokenizer: Tokenizer

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False)

    def token(self, piece: Piece) -> int:
        return piece_id(self.tokenizer, as_bytes(piece))


def build_model(
    folder: Path,
    architecture: str = "qwen3",
    *,
    script: Script | None = _DEFAULT_SCRIPT,
    template: Template = PROMPT_OPENS,
    certain: bool = False,
    dtype: str = "float32",
    bits: int | None = None,
    group_size: int = 32,
    seed: int = 0,
    config: dict | None = None,
    generation: dict | None = None,
) -> TinyModel:
    """`config` and `generation` override entries of config.json and generation_config.json."""
    links = script.successors(template.model_opens_thinking, template.end) if script else {}
    tokenizer = build_tokenizer([*links, *links.values()], template)
    end = {"eos_token_id": tokenizer.token_to_id(template.end)}
    config = tiny_config(architecture, tokenizer.get_vocab_size()) | end | (config or {})

    model_class, arguments_class = model_classes(config)
    module = model_class(arguments_class.from_dict(config))
    rng = np.random.default_rng(seed)
    shapes = {name: array.shape for name, array in tree_flatten(module.parameters())}
    weights = layer_weights(shapes, config, rng)
    if script:
        successors = [piece_id(tokenizer, as_bytes(script.answer[0]))] * config["vocab_size"]
        for piece, successor in links.items():
            successors[piece_id(tokenizer, piece)] = piece_id(tokenizer, successor)
        write_script(weights, config, successors, certain, rng)
    else:
        write_random_head(weights, config, list(tokenizer.get_added_tokens_decoder()), rng)
    module.load_weights([(name, _array(values, dtype)) for name, values in weights.items()])
    if bits:
        module, config = quantize_model(module, config, group_size, bits)

    folder.mkdir(parents=True, exist_ok=True)
    parameters = dict(tree_flatten(module.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), parameters, {"format": "mlx"})
    _write_json(folder / "config.json", config)
    defaults = end | (_GREEDY if script else {})
    _write_json(folder / "generation_config.json", defaults | (generation or {}))
    _save_tokenizer(folder, architecture, tokenizer, template)
    return TinyModel(folder, script, config, tokenizer)


def _array(values: np.ndarray, dtype: str) -> mx.array:
    return mx.array(values, mx.int32 if values.dtype.kind == "i" else getattr(mx, dtype))


def _save_tokenizer(
    folder: Path, architecture: str, tokenizer: Tokenizer, template: Template
) -> None:
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "bos_token": template.bos,
        "eos_token": template.end,
        "clean_up_tokenization_spaces": False,
    }
    if architecture.startswith("qwen3_5"):
        # Without an auto_map, transformers swaps in this family's own pre-tokenizer.
        settings["auto_map"] = {"AutoTokenizer": [None, None]}
    _write_json(folder / "tokenizer_config.json", settings)
    if template.text is not None:
        (folder / "chat_template.jinja").write_text(template.text, encoding="utf-8")


def _write_json(path: Path, value: dict) -> None:
    path.write_text(json.dumps(value, indent=2))
