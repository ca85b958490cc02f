"""The models that the parts run. Each is made once, and kept in the work folder."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download
from mlx_lm.convert import convert

from ds4.bench.errors import BenchError
from ds4.bench.suites.agent_script import LAST_RESULT
from tests.support.script import Script
from tests.support.templates import PROMPT_OPENS, Template
from tests.support.tiny import build_model

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Two tokens that SmolLM2's chats never use become its think markers.
_THINK_MARKERS = {"<repo_name>": "<think>", "<reponame>": "</think>"}

# Big enough that a prefill of 300 tokens takes far longer than a request's HTTP and rendering.
# Attention is narrow, or stock MLX on a CPU would need minutes for the longest context.
_SCRIPTED_SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 8192,
}


def smollm2_4bit(work: Path) -> Path:
    def make(target: Path) -> None:
        convert(str(_source()), str(target), quantize=True)

    return _kept(work / "SmolLM2-135M-Instruct-4bit", make)


def smollm2_thinking(work: Path) -> Path:
    """The same weights behind a template that opens a think block, and drops it from history."""

    def make(target: Path) -> None:
        shutil.copytree(smollm2_4bit(work), target)
        for path in (target / "tokenizer.json", target / "tokenizer_config.json"):
            text = path.read_text(encoding="utf-8")
            for spare, marker in _THINK_MARKERS.items():
                text = text.replace(json.dumps(spare), json.dumps(marker))
            path.write_text(text, encoding="utf-8")
        (target / "chat_template.jinja").write_text(str(PROMPT_OPENS.text), encoding="utf-8")

    return _kept(work / "SmolLM2-135M-Instruct-4bit-thinking", make)


def smollm2_gguf(work: Path, python: str) -> Path:
    def make(target: Path) -> None:
        _write_gguf(python, _source(), target, "Q4_0")

    return _kept(work / "SmolLM2-135M-Instruct-Q4_0.gguf", make)


def gguf_of(model: Path, python: str) -> Path:
    """A Llama folder's weights in float32."""
    return _kept(model.with_suffix(".gguf"), lambda path: _write_gguf(python, model, path, "F32"))


def scripted_thinker(work: Path, answer_tokens: int) -> Path:
    """Thinks, gives an answer of exactly that length, and ends its turn, in any server."""

    def make(target: Path) -> None:
        answer = ("Answer:", *(f" w{index:03}" for index in range(answer_tokens - 1)))
        build_model(target, script=Script(answer=answer), certain=True, config=_SCRIPTED_SHAPE)

    return _kept(work / f"scripted-thinker-{answer_tokens}", make)


def scripted_agent(work: Path) -> Path:
    """Thinks and calls `edit` at every turn, but answers once the tests pass, in any server."""

    def words(letter: str, count: int) -> tuple[str, ...]:
        return tuple(f" {letter}{index:03}" for index in range(count))

    call = (
        "<tool_call>",
        '\n{"name": "edit", "arguments": {"path": "orders.py", "old_string": "Old:',
        *words("o", 24),
        '", "new_string": "New:',
        *words("n", 24),
        '"}}\n',
        "</tool_call>",
    )
    script = Script(
        thought=("Thought:", *words("t", 60)),
        answer=("Answer:", *words("w", 100)),
        chains=(("\n\n", *call),),
    )
    text = Path(__file__).with_name("agent.jinja").read_text(encoding="utf-8")
    template = Template(f"{{%- set last_result = {json.dumps(LAST_RESULT)} -%}}\n{text}")

    def make(target: Path) -> None:
        shape = _SCRIPTED_SHAPE | {"intermediate_size": 768, "num_hidden_layers": 2}
        build_model(target, "llama", script=script, template=template, certain=True, config=shape)

    return _kept(work / "scripted-agent", make)


def _write_gguf(python: str, folder: Path, target: Path, kind: str) -> None:
    script = Path(__file__).parents[1] / "make_gguf.py"
    if subprocess.run([python, script, folder, target, kind], check=False).returncode:
        raise BenchError(f"{script.name} failed under {python}")


def _source() -> Path:
    patterns = ["*.json", "model.safetensors", "merges.txt"]
    return Path(snapshot_download(SMOLLM2, allow_patterns=patterns))


def _kept(path: Path, make: Callable[[Path], None]) -> Path:
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    return path
