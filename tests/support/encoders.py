"""Tiny embedding models and rerankers with random weights, saved as sentence-transformers saves."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTH, HIDDEN, LAYERS, POSITIONS, MAX_TOKENS = 64, 96, 3, 200, 160
PROMPTS = {"query": "find: ", "document": "text: "}
EMBEDDERS = ("bert", "xlm-roberta", "qwen3", "gemma3_text")
RERANKERS = ("bert", "xlm-roberta", "qwen3")
PAIR_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}so{% endif %}"
)

_CONTROL = ["<s>", "<pad>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = {token: id for id, token in enumerate([*_CONTROL, *string.printable, "yes", "no"])}
_CLASSES = {
    "bert": "Bert",
    "xlm-roberta": "XLMRoberta",
    "qwen3": "Qwen3",
    "gemma3_text": "Gemma3Text",
}
_POOLING = {"bert": "mean", "xlm-roberta": "cls", "qwen3": "lasttoken", "gemma3_text": "mean"}


def build_encoder(folder, family="bert", reranker=False):
    """Each character is a token. Gemma has two dense heads, and windows shorter than a sentence."""
    is_bert = family in ("bert", "xlm-roberta")
    head = "Model" if not reranker else "ForSequenceClassification" if is_bert else "ForCausalLM"
    config = {
        "model_type": family,
        "architectures": [_CLASSES[family] + head],
        "vocab_size": len(VOCABULARY),
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": POSITIONS,
        "pad_token_id": 1,
        "id2label": {"0": "LABEL_0"},
    }
    if is_bert:
        config |= {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "type_vocab_size": 2}
    else:
        config |= {"num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 1e-6}
        config |= {"rope_theta": 500.0, "tie_word_embeddings": False}
    if family == "gemma3_text":
        config |= {"use_bidirectional_attention": True, "sliding_window": 12}
        config |= {"query_pre_attn_scalar": 20, "rope_local_base_freq": 50.0}
        config["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    write(folder / "config.json", config)
    shapes = _bert_shapes(family, reranker) if is_bert else _decoder_shapes(family, reranker)
    _save_weights(folder, shapes)
    _save_tokenizer(folder, family, reranker)

    modules = ["Transformer"]
    if reranker and not is_bert:
        modules.append("LogitScore")
        answers = {"true_token_id": VOCABULARY["yes"], "false_token_id": VOCABULARY["no"]}
        write(folder / "1_LogitScore/config.json", answers)
        write(folder / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
        call = {"method": "forward", "method_output_name": "logits"}
        own = {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
        own["modality_config"] = {"text": call, "message": call | {"format": "flat"}}
        own["processing_kwargs"] = {"chat_template": {"add_generation_prompt": True}}
        write(folder / "sentence_bert_config.json", own)
    elif reranker:
        return folder
    else:
        modules += ["Pooling", *["Dense"] * 2 * (family == "gemma3_text"), "Normalize"]
        pooling = {"embedding_dimension": WIDTH, "pooling_mode": _POOLING[family]}
        write(folder / "1_Pooling/config.json", pooling)
        write(folder / "sentence_bert_config.json", {"max_seq_length": MAX_TOKENS})
        write(folder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    if "Dense" in modules:
        _save_dense(folder / "2_Dense", WIDTH, HIDDEN, "activation.Tanh", bias=True)
        _save_dense(folder / "3_Dense", HIDDEN, 48, "linear.Identity", bias=False)
    steps = [
        {"name": str(i), "path": f"{i}_{name}" if i else "", "type": _module_type(name)}
        for i, name in enumerate(modules)
    ]
    write(folder / "modules.json", steps)
    return folder


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def update(path, **entries):
    write(path, json.loads(path.read_text()) | entries)


def _module_type(name):
    package = "cross_encoder.modules" if name == "LogitScore" else "models"
    return f"sentence_transformers.{package}.{name}"


def _bert_shapes(family, reranker):
    layer = {
        f"attention.{name}": (WIDTH, WIDTH) for name in ("self.query", "self.key", "self.value")
    }
    layer |= {"attention.output.dense": (WIDTH, WIDTH), "attention.output.LayerNorm": (WIDTH,)}
    layer |= {"intermediate.dense": (HIDDEN, WIDTH), "output.dense": (WIDTH, HIDDEN)}
    layer["output.LayerNorm"] = (WIDTH,)
    parts = {
        f"encoder.layer.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()
    }
    parts["embeddings.LayerNorm"] = (WIDTH,)
    tables = {"word": len(VOCABULARY), "position": POSITIONS, "token_type": 2}
    parts |= {f"embeddings.{name}_embeddings": (rows, WIDTH) for name, rows in tables.items()}
    if family == "bert" or not reranker:
        parts["pooler.dense"] = (WIDTH, WIDTH)
    if reranker and family == "bert":
        parts = {f"bert.{name}": shape for name, shape in parts.items()} | {
            "classifier": (1, WIDTH)
        }
    elif reranker:
        parts = {f"roberta.{name}": shape for name, shape in parts.items()}
        parts |= {"classifier.dense": (WIDTH, WIDTH), "classifier.out_proj": (1, WIDTH)}
    biases = {f"{name}.bias": shape[:1] for name, shape in parts.items() if "_emb" not in name}
    return {f"{name}.weight": shape for name, shape in parts.items()} | biases


def _decoder_shapes(family, reranker):
    attention = {"q_proj": (128, WIDTH), "k_proj": (64, WIDTH), "v_proj": (64, WIDTH)}
    attention |= {"o_proj": (WIDTH, 128), "q_norm": (32,), "k_norm": (32,)}
    layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
    layer |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH)}
    layer["mlp.down_proj"] = (WIDTH, HIDDEN)
    norms = ["input", "post_attention"]
    norms += ["pre_feedforward", "post_feedforward"] * (family == "gemma3_text")
    layer |= {f"{name}_layernorm": (WIDTH,) for name in norms}
    parts = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    parts |= {"embed_tokens": (len(VOCABULARY), WIDTH), "norm": (WIDTH,)}
    if reranker:
        parts = {f"model.{name}": shape for name, shape in parts.items()}
        parts["lm_head"] = (len(VOCABULARY), WIDTH)
    return {f"{name}.weight": shape for name, shape in parts.items()}


def _save_weights(folder, shapes):
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32)
        is_scale = len(shape) == 1 and name.endswith("weight")
        weights[name] = noise * shape[1] ** -0.5 if len(shape) == 2 else noise / 8 + is_scale
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _save_dense(folder, inputs, outputs, activation, bias):
    config = {"in_features": inputs, "out_features": outputs, "bias": bias}
    write(
        folder / "config.json", config | {"activation_function": f"torch.nn.modules.{activation}"}
    )
    biases = {"linear.bias": (outputs,)} if bias else {}
    _save_weights(folder, {"linear.weight": (outputs, inputs), **biases})


def _save_tokenizer(folder, family, reranker):
    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer.add_special_tokens(_CONTROL)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>" if family == "qwen3" else "<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1" if family == "bert" else "<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", 0), ("</s>", 2)],
    )
    # As in MiniLM's file, these are left over from training and must have no effect.
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16, pad_id=1, pad_token="<pad>")
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
    config |= {"pad_token": "<pad>", "eos_token": "</s>", "model_max_length": 180}
    if reranker and family == "qwen3":
        config["chat_template"] = PAIR_TEMPLATE
    write(folder / "tokenizer_config.json", config)
