"""A chat format for each family of models, on a small byte-level vocabulary with its markers.

Each uses its vendor's template if the folder of those is there, and else a small one of ours.
"""

import json
import tempfile
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path

import tokenizers
from transformers import AutoTokenizer

from ds4.chat.format import ChatFormat
from ds4.model.architectures import deepseek_v4
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer
from tests.support.templates import own_template, vendor_template

NOW = datetime(2031, 5, 17)
PADDING = 40

_CORPUS = (
    "the user asks the assistant what the weather is.\n\nthe system thinks, then answers.\n"
    '{"name": "get_weather", "arguments": {"city": "Oslo", "days": 3}}\n}}\n {" ": " ", "\n'
    "<function=name>\n<parameter=city>\n</parameter>\n</function>\n analysis commentary final"
)


@dataclass(frozen=True)
class Vendor:
    file: str | None
    stops: str
    """What the model's files name. The first is eos_token."""
    special: str = ""
    unflagged: str = ""
    """Added tokens that are not marked as special."""
    bos: str | None = None


_THINK = "<think> </think> "
_QWEN = {
    "stops": "<|endoftext|>",
    "special": "<|im_start|> <|im_end|>",
    "unflagged": _THINK + "<tool_call> </tool_call> <tool_response> </tool_response> <table>",
}
_DEEPSEEK = {
    "stops": "<｜end▁of▁sentence｜>",
    "bos": "<｜begin▁of▁sentence｜>",
    "unflagged": _THINK
    + "<｜User｜> <｜Assistant｜> ｜DSML｜ <｜tool▁sep｜> "
    + " ".join(
        f"<｜tool▁{part}▁{side}｜>"
        for part in ("calls", "call", "outputs", "output")
        for side in ("begin", "end")
    ),
}
_GLM = {
    "stops": "<|endoftext|> <|user|> <|observation|>",
    "special": "[gMASK] <sop> <|system|> <|assistant|>",
    "unflagged": _THINK + "<tool_call> </tool_call> <tool_response> </tool_response> "
    "<arg_key> </arg_key> <arg_value> </arg_value>",
}
_MISTRAL = {
    "stops": "</s>",
    "bos": "<s>",
    "special": "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [TOOL_CALLS] "
    "[/AVAILABLE_TOOLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CONTENT]",
}
VENDORS = {
    "qwen3": Vendor("Qwen-Qwen3-0.6B", **_QWEN),
    "qwen3-coder": Vendor("Qwen3-Coder", **_QWEN),
    "qwen3.5": Vendor("Qwen3.5-4B", **_QWEN),
    "smollm3": Vendor("HuggingFaceTB-SmolLM3-3B", **_QWEN),
    "r1": Vendor("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", **_DEEPSEEK),
    "v3.1": Vendor("deepseek-ai-DeepSeek-V3.1", **_DEEPSEEK),
    "v3.2": Vendor("deepseek-ai-DeepSeek-V3.2", **_DEEPSEEK),
    "v4": Vendor("deepseek-ai-DeepSeek-V4", **_DEEPSEEK),
    "glm4.6": Vendor("GLM-4.6", **_GLM),
    "glm4.7": Vendor("GLM-4.7-Flash", **_GLM),
    "mistral": Vendor("Mistral-Small-3.2-24B-Instruct-2506", **_MISTRAL),
    "ministral": Vendor(
        "mistralai-Ministral-3-14B-Reasoning-2512", **_MISTRAL, unflagged="[THINK] [/THINK]"
    ),
    "llama": Vendor(
        "meta-llama-Llama-3.2-3B-Instruct",
        "<|end_of_text|>",
        "<|start_header_id|> <|end_header_id|> <|eot_id|> <|python_tag|>",
        bos="<|begin_of_text|>",
    ),
    "kimi": Vendor(
        "Kimi-K2-Thinking",
        "[EOS]",
        "<|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
        _THINK + "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
    ),
    "gemma4": Vendor(
        "google-gemma-4-31B-it",
        "<eos>",
        "<|turn> <turn|> <|channel> <channel|> <|think|> <|tool> <tool|> <|tool_call> "
        '<tool_call|> <|tool_response> <tool_response|> <|"|>',
        bos="<bos>",
    ),
    "gpt-oss": Vendor(
        "openai-gpt-oss-120b",
        "<|endoftext|>",
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|return|> <|call|>",
    ),
}
STAND_INS = {
    "qwen3": own_template("chatml", calls="json", thinking_style="model opens"),
    "qwen3-coder": own_template("chatml", calls="xml", thinking_style=""),
    "qwen3.5": own_template("chatml", calls="xml", thinking_style="prompt opens"),
    "smollm3": own_template("plain", thinks=True, offer=""),
    "r1": own_template("deepseek", fenced=True),
    "v3.1": own_template("deepseek", fenced=False),
    "v3.2": own_template("dsml", section="function_calls"),
    "v4": Path(deepseek_v4.__file__).with_name("chat_template.jinja").read_text(encoding="utf-8"),
    "glm4.6": own_template("glm", gap="\n"),
    "glm4.7": own_template("glm", gap=""),
    "mistral": own_template("mistral", with_ids=True),
    "ministral": own_template("mistral", with_ids=False),
    "llama": own_template("llama"),
    "kimi": own_template("kimi"),
    "gemma4": own_template("gemma"),
    "gpt-oss": own_template("harmony"),
}
CHATML = Vendor(None, **_QWEN)
THINKERS = [name for name in VENDORS if name not in ("qwen3-coder", "mistral", "llama")]
CALLERS = list(VENDORS)

_folders = tempfile.TemporaryDirectory()


class Model:
    def __init__(self, folder, *, think=True):
        self.folder = folder
        self.tokenizer = load_tokenizer(ModelSource.read(folder))
        self.reference = AutoTokenizer.from_pretrained(folder)
        self.vocabulary = len(self.reference) + PADDING
        self.format = ChatFormat(
            self.tokenizer, vocabulary=self.vocabulary, think=think, clock=lambda: NOW
        )
        self.encode = self.tokenizer.encode_more

    def spell(self, text):
        """One token for each byte, so that markers too come in pieces."""
        return [self._byte_ids[byte] for byte in text.encode()]

    @property
    @cache  # noqa: B019
    def _byte_ids(self):
        pieces = {self.format.token_bytes(id): id for id in range(self.vocabulary)}
        return [pieces[bytes([byte])] for byte in range(256)]


@cache
def vendor(name):
    return custom(vendor_template(VENDORS[name].file) or STAND_INS[name], VENDORS[name])


def custom(template, like=CHATML, *, think=True, **files):
    """`files` adds to the folder's JSON files, which are named without their extension."""
    return Model(write_folder(like, template, **files), think=think)


def write_folder(spec, template, **files):
    folder = Path(tempfile.mkdtemp(dir=_folders.name))
    backend = tokenizers.Tokenizer.from_str(_vocabulary())
    stops = spec.stops.split()
    backend.add_special_tokens([*stops, *spec.special.split(), *filter(None, [spec.bos])])
    backend.add_tokens(spec.unflagged.split())
    if spec.bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            f"{spec.bos} $A", special_tokens=[(spec.bos, backend.token_to_id(spec.bos))]
        )
    backend.save(str(folder / "tokenizer.json"))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    defaults = {
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": stops[0],
            "bos_token": spec.bos,
        },
        "generation_config": {"eos_token_id": [backend.token_to_id(stop) for stop in stops]},
    }
    for name in {*defaults, *files}:
        content = defaults.get(name, {}) | files.get(name, {})
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@cache
def _vocabulary():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(
                tokenizers.Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+(?!\S)|\s+"),
                "isolated",
            ),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([_CORPUS, "<a>\n\n<b>\n\n"], trainer)
    return backend.to_str()
