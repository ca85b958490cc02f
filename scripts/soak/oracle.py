"""A tiny model, and the right answer to each request.

Left alone, the model follows a script: it thinks, calls a tool, and answers the result. Biased
towards letters, it spells a string that depends on its whole prompt. One cold pass of stock mlx-lm
tells whether that string is the prompt's own, so a wrong cache or a crossed reply shows.
"""

import asyncio
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import ascii_lowercase

import jinja2
import mlx.core as mx
import numpy as np

from ds4.chat.conversation import Message
from ds4.engine.build import release_thread
from tests.support.reference import load_model
from tests.support.script import Script
from tests.support.templates import PROMPT_OPENS
from tests.support.tiny import build_model

TOOL = {"name": "tide", "description": "", "parameters": {"type": "object"}}
ARGUMENTS = {"port": "Tromsø"}
SCRIPT = Script(call=("tide", ARGUMENTS))
# Each byte is the token of its own number.
LETTERS = list(ascii_lowercase.encode())
# Without the penalty it would soon repeat one letter, whatever the prompt.
_PENALTY = 1
SPELLING = {"logit_bias": {str(letter): 30 for letter in LETTERS}, "frequency_penalty": _PENALTY}
_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
_ROUNDING = 2e-3


class Oracle:
    def __init__(self, folder: Path, architecture: str) -> None:
        # MLX's arrays belong to one thread, and it must not be the clients'.
        self._thread = ThreadPoolExecutor(1)
        building = self._thread.submit(
            build_model, folder, architecture, script=SCRIPT, config=_SIZES
        )
        self._tiny = building.result()
        _shorten_words(folder / "tokenizer.json")
        self._model, _ = self._thread.submit(load_model, folder).result()
        environment = jinja2.Environment()
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        self._template = environment.from_string(PROMPT_OPENS.text or "")

    def close(self) -> None:
        """MLX aborts the process at its exit if a thread has ended with its streams open."""
        del self._model
        self._thread.submit(release_thread).result()
        self._thread.shutdown()

    def prompt(self, messages: Sequence[Message], think: bool) -> str:
        turns = [
            {
                "role": message.role,
                "content": message.content,
                "reasoning_content": message.reasoning,
                "tool_calls": [{"function": call} for call in message.tool_calls],
            }
            for message in messages
        ]
        return self._template.render(
            messages=turns,
            tools=[{"type": "function", "function": TOOL}],
            enable_thinking=think,
            add_generation_prompt=True,
        )

    def count(self, prompt: str) -> int:
        return len(self._tiny.encode(prompt))

    async def spells(self, prompt: str, text: str) -> bool:
        """Whether each letter is the likeliest one there, within rounding."""
        return await asyncio.wrap_future(self._thread.submit(self._spells, prompt, text))

    def _spells(self, prompt: str, text: str) -> bool:
        letters = list(text.encode())
        if not letters or not set(letters) <= set(LETTERS):
            return False
        tokens = self._tiny.encode(prompt) + letters[:-1]
        logits = np.array(self._model(mx.array([tokens]))[0, -len(letters) :])
        for position, letter in enumerate(letters):
            logits[position + 1 :, letter] -= _PENALTY
        chosen = logits[range(len(letters)), letters]
        return bool((chosen >= logits[:, LETTERS].max(axis=1) - _ROUNDING).all())


def _shorten_words(file: Path) -> None:
    """Keeps the ids, but makes each byte a word.

    The tokenizers library caches thousands of words. Here a whole message would be one, and that
    cache would take long to fill and look like a leak.
    """
    tokenizer = json.loads(file.read_bytes())
    tokenizer["pre_tokenizer"]["pretokenizers"][-1]["pattern"]["Regex"] += "|."
    file.write_text(json.dumps(tokenizer))
