"""Chat templates for tiny models.

`PROMPT_OPENS` (the default) and `MODEL_OPENS` are one ChatML template with `enable_thinking` and
Hermes-JSON tool calls. It drops the reasoning of earlier turns and keeps that of the current tool
loop. They differ in who writes `<think>`: the prompt, as with Qwen3.5, or the model, as with Qwen3.
After a tool result the prompt ends in `<|answer|>`, so that a script can tell that turn apart.

Any other template needs its markers, and script chains from the last token of its prompt:

    harmony = Template(
        own_template("harmony"),
        special=("<|start|>", "<|channel|>", "<|message|>", "<|end|>"),
        end="<|return|>",
    )
    tiny_model("gpt_oss", template=harmony, script=Script(chains=(("assistant", ...),)))
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

# A worktree or a nested clone has the folder further up than right beside it.
_PLACES = [parent / "shared" / "templates" for parent in Path(__file__).resolve().parents[3:]]
VENDOR_TEMPLATES = Path(
    os.environ.get("DS4_TEST_TEMPLATES") or next(filter(Path.is_dir, _PLACES), _PLACES[0])
)


@dataclass(frozen=True)
class Template:
    text: str | None
    """None saves a model without a chat template."""
    special: tuple[str, ...] = ("<|endoftext|>", "<|im_start|>", "<|answer|>")
    markers: tuple[str, ...] = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    """Added tokens that are not special."""
    end: str = "<|im_end|>"
    """The special token that ends a turn: the eos token of every file."""
    bos: str | None = None
    """A special token that the tokenizer puts first when asked to add special tokens."""
    model_opens_thinking: bool = False


def _thinking_template(prompt_opens: bool) -> Template:
    body = Path(__file__).with_name("thinking.jinja").read_text()
    text = f"{{%- set prompt_opens = {str(prompt_opens).lower()} -%}}\n{body}"
    return Template(text, model_opens_thinking=not prompt_opens)


PROMPT_OPENS = _thinking_template(prompt_opens=True)
MODEL_OPENS = _thinking_template(prompt_opens=False)
NO_TEMPLATE = Template(None)


def own_template(name: str, **variables) -> str:
    """One of ours from `chat_templates/`. Its first comment explains its variables."""
    folder = Path(__file__).with_name("chat_templates")
    settings = [f"{{%- set {key} = {json.dumps(value)} -%}}" for key, value in variables.items()]
    files = [(folder / f"{each}.jinja").read_text(encoding="utf-8") for each in ("preamble", name)]
    return "".join(settings + files)


def vendor_template(name: str) -> str | None:
    """A vendor's template, such as "Qwen3.5-4B". None if the folder of them is absent."""
    if not VENDOR_TEMPLATES.is_dir():
        return None
    return (VENDOR_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def shared_template(name: str) -> str:
    """Like `vendor_template`, for a test that has no meaning without it and so skips."""
    return vendor_template(name) or pytest.skip(f"no vendors' templates in {VENDOR_TEMPLATES}")
