"""Writes a Llama model as a GGUF for llama.cpp: python make_gguf.py FOLDER OUT.gguf [Q4_0|F32]

Takes SmolLM2 and the generated models, and needs only the gguf package. By default every matrix is
Q4_0, the embedding included, which makes 4.5 bits a weight, as in MLX's 4-bit form.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf  # type: ignore[import-not-found]
import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float32]

FILE_TYPES = {"Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0, "F32": gguf.LlamaFileType.ALL_F32}


def read_tensors(path: Path) -> Iterator[tuple[str, Weights]]:
    """Read here because numpy, and so the safetensors package, has no bfloat16."""
    data = path.read_bytes()
    body = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:body]).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in ("BF16", "F32"):
            sys.exit(f"{path}: {name} is {entry['dtype']}, and only BF16 and F32 are supported")
        start, end = entry["data_offsets"]
        raw = data[body + start : body + end]
        if entry["dtype"] == "BF16":
            raw = (np.frombuffer(raw, np.uint16).astype(np.uint32) << 16).tobytes()
        yield name, np.frombuffer(raw, np.float32).reshape(entry["shape"])


def interleave(weights: Weights, heads: int) -> Weights:
    """llama.cpp rotates neighboring features, where transformers rotates the halves of a head."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def write_shape(writer: Any, config: dict[str, Any]) -> None:
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    if head_dim := config.get("head_dim"):
        writer.add_key_length(head_dim)
        writer.add_value_length(head_dim)
        writer.add_rope_dimension_count(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def write_tokenizer(writer: Any, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    merged = bool(tokenizer["model"]["merges"])
    bytes_by_letter = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}

    def entry(token: str) -> tuple[str, int]:
        if token in added:
            special = added[token]["special"]
            return token, gguf.TokenType.CONTROL if special else gguf.TokenType.USER_DEFINED
        if merged or len(token) == 1:
            return token, gguf.TokenType.NORMAL
        # A generated model has no merges. llama.cpp finds a user-defined token whole in the text.
        return bytes(map(bytes_by_letter.__getitem__, token)).decode(), gguf.TokenType.USER_DEFINED

    tokens, kinds = zip(*map(entry, sorted(ids, key=ids.__getitem__)), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)
    vocabulary = gguf.SpecialVocab(folder, load_merges=True)
    # llama.cpp refuses an empty list. No text has the two NUL bytes that this would merge.
    vocabulary.merges = vocabulary.merges or ["Ā Ā"]
    vocabulary.add_to_gguf(writer)


def main(folder: Path, target: Path, kind_name: str = "Q4_0") -> None:
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, "llama")
    kind = gguf.GGMLQuantizationType[kind_name]
    writer.add_file_type(FILE_TYPES[kind_name])
    write_shape(writer, config)
    write_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for source_name, weights in read_tensors(folder / "model.safetensors"):
        name = names.get_name(source_name, try_suffixes=(".weight",))
        if (projection := source_name.split(".")[-2]) in heads:
            weights = interleave(weights, heads[projection])
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[3:] not in ([], *([name] for name in FILE_TYPES)):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
