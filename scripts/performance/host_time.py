"""Measures the CPU time that the host spends around a long turn whose history is all cached.

Run it with `python -m scripts.performance.host_time`. It loads a tokenizer and no weights.
"""

import argparse
import json
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TypeVar

from huggingface_hub import snapshot_download

from ds4.bench import prose
from ds4.chat.conversation import Chat, Message, Tool, ToolCall
from ds4.chat.format import ChatFormat
from ds4.chat.prompt.template import load_template
from ds4.chat.tokenizer import Tokenizer
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer
from ds4.speculate.lookup.sources import SourceBuilder
from ds4.tokens import Tokens, as_tokens

Result = TypeVar("Result")

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string", "description": "A file."}}}
_TOOLS = tuple(Tool(f"read_{n}", prose.passage(400, seed=n), _SCHEMA) for n in range(20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--chat-template", type=Path)
    parser.add_argument("--tokens", type=int, default=113_000, help="the history's length")
    parser.add_argument("--characters", type=int, default=1200, help="a message's length")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()

    folder = Path(options.model)
    if not folder.is_dir():
        files = ["*.json", "*.jinja", "*.model"]
        folder = Path(snapshot_download(options.model, allow_patterns=files))
    tokenizer = load_tokenizer(ModelSource.read(folder))
    template = load_template(tokenizer, options.chat_template)
    vocabulary = tokenizer.size
    format = ChatFormat(
        tokenizer, vocabulary=vocabulary, think=True, context=2 * options.tokens, template=template
    )
    texts = (f"{seed}. {prose.passage(options.characters, seed=seed)}" for seed in count())

    print(f"{vocabulary} entries; median CPU milliseconds of {options.repeats} turns\n")
    print("| History | Tokens | Messages | Before the model | After it | One whole encoding |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, tools in (("Chat", ()), ("Tool loop", _TOOLS)):
        chat = Chat((Message("system", next(texts)), Message("user", next(texts))), tools)
        while format.count(chat) < options.tokens:
            chat = _after(chat, _reply(chat, texts), texts)
        rows, sources = [], SourceBuilder(format)
        for _ in range(options.repeats + 1):
            reply = _reply(chat, texts)
            rows.append(_turn(format, sources, tokenizer, chat, reply))
            chat = _after(chat, reply, texts)
        _print_row(name, format.count(chat), str(len(chat.messages)), rows[1:])

    text, rows = format.prompt_text(chat), []
    for _ in range(options.repeats + 1):
        text += next(texts)
        rows.append(_completion(format, tokenizer, text))
    _print_row("Raw text", len(format.tokenize(text)), "", rows[1:])


def _reply(chat: Chat, texts: Iterator[str]) -> Message:
    if not chat.tools:
        return Message("assistant", next(texts), next(texts)[:200])
    number = len(chat.messages)
    call = ToolCall(f"call{number:05}", chat.tools[0].name, json.dumps({"path": f"{number}.txt"}))
    return Message("assistant", reasoning=next(texts)[:200], tool_calls=(call,))


def _after(chat: Chat, reply: Message, texts: Iterator[str]) -> Chat:
    answers = [
        Message("tool", _listing(next(texts)), tool_call_id=call.id) for call in reply.tool_calls
    ]
    return replace(
        chat, messages=(*chat.messages, reply, *(answers or [Message("user", next(texts))]))
    )


def _listing(text: str) -> str:
    """Numbered lines, as an agent reads a file, so that the lookup has views to keep."""
    return "\n".join(f"{n:6}\t{line}" for n, line in enumerate(textwrap.wrap(text), 1))


def _turn(
    format: ChatFormat, sources: SourceBuilder, tokenizer: Tokenizer, chat: Chat, reply: Message
) -> list[float]:
    """Both figures include making the engine's array, and the first the lookup's index."""

    def predict() -> object:
        prefix = format.next_prefix(chat, reply)
        return as_tokens(prefix.tokens) if prefix else _fail("the next prompt was not predicted")

    def prepare() -> Tokens:
        prompt = format.prompt(chat)
        sources.build(prompt)
        return as_tokens(prompt.tokens)

    tokens, before = _timed(prepare)
    _, after = _timed(predict)
    text = format.prompt_text(chat)
    whole, baseline = _timed(lambda: tokenizer.encode(text))
    if tokens.tolist() != whole:
        _fail("the tokens differ from those of a whole encoding")
    return [before, after, baseline]


def _completion(format: ChatFormat, tokenizer: Tokenizer, text: str) -> list[float]:
    tokens, before = _timed(lambda: as_tokens(format.raw_prompt(text).tokens))
    whole, baseline = _timed(lambda: tokenizer.encode_document(text))
    if tokens.tolist() != whole:
        _fail("the tokens differ from those of a whole encoding")
    return [before, 0, baseline]


def _timed(work: Callable[[], Result]) -> tuple[Result, float]:
    start = time.process_time()
    return work(), 1000 * (time.process_time() - start)


def _print_row(name: str, tokens: int, messages: str, rows: list[list[float]]) -> None:
    medians = (statistics.median(column) for column in zip(*rows, strict=True))
    cells = (f"{milliseconds:.1f}" if milliseconds else "" for milliseconds in medians)
    print(f"| {name} | {tokens} | {messages} | {' | '.join(cells)} |")


def _fail(cause: str) -> None:
    raise SystemExit(cause)


if __name__ == "__main__":
    main()
