"""Compiles what a request demands of its reply into llguidance grammars."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ds4.chat.conversation import Chat, Tool
from ds4.chat.grammar.constraint import Mask, Rules
from ds4.chat.grammar.lark import Grammar, SchemaError, quote
from ds4.chat.output.markers import reply_markers
from ds4.chat.output.stops import StopIds
from ds4.chat.output.thinking import Thinker
from ds4.chat.prompt.capabilities import TemplateCapabilities
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.prompt.rendering import Opening, Rendering
from ds4.chat.tokenizer import Tokenizer
from ds4.chat.tools.base import CallFormat
from ds4.errors import RequestError

_GAP = r"/[ \n]{1,4}/?"
"""Whitespace around markers. It is bounded so that a weak model cannot write it for ever."""
_ANY_OBJECT = {"type": "object"}
_SPECIAL = b"\xff"
"""llguidance's prefix for a token that no text can match."""


class RuleMaker:
    def __init__(
        self,
        tokenizer: Tokenizer,
        thinker: Thinker,
        capabilities: TemplateCapabilities,
        escaper: Escaper,
        stop_ids: StopIds,
        vocabulary: int,
    ) -> None:
        self._tokenizer, self._thinker, self._tools = tokenizer, thinker, capabilities.tools
        self._stop_ids, self._vocabulary = stop_ids, vocabulary
        # Grammars take a reply's own markers as text, as the reader does.
        markup = "".join(reply_markers(thinker.style, capabilities))
        self._escaper = Escaper(
            tokenizer, [text for text in escaper.controls if text not in markup]
        )
        self._lock = threading.Lock()
        self._trie: LLTokenizer | None = None
        self._compile = lru_cache(maxsize=32)(self._compile_anew)

    def make(
        self, chat: Chat, rendering: Rendering, opening: Opening, *, single_call: bool
    ) -> Rules | None:
        choice = chat.tool_choice
        required = choice.mode == "required"
        demands = required or chat.schema is not None
        banned = list(self._stop_ids.ids) if demands else []
        if rendering.banned_token is not None:
            banned.append(rendering.banned_token)

        grammar = Grammar()
        calls = answer = reply = None
        options = []
        if chat.schema is not None and not required:
            try:
                content = grammar.json(chat.schema)
                self._compile(grammar.text(content))
            except SchemaError as error:
                raise RequestError(f"unsupported schema: {error}", "response_format") from None
            style = self._thinker.style
            header = style.answer_header if style and opening.start != "answering" else ""
            options.append(f"{quote(header)} {content}")
        if (
            self._tools
            and rendering.may_call
            and (demands or any(tool.strict for tool in chat.tools))
        ):
            tools = [
                tool if tool.strict or required else replace(tool, parameters=_ANY_OBJECT)
                for tool in chat.tools
                if choice.name in (None, tool.name)
            ]
            rule = self._calls(grammar, self._tools.format, tools, single=single_call)
            calls = self._compile(grammar.text(rule))
            options.append(rule)
        if demands:
            reply, answer = self._whole_reply(grammar, " | ".join(options), rendering, opening)
        if not (demands or calls or banned):
            return None
        return Rules(
            encode=self._encode,
            reply=reply,
            answer=answer,
            calls=calls,
            elsewhere=self._all_but(banned) if banned else None,
        )

    def _whole_reply(
        self, grammar: Grammar, options: str, rendering: Rendering, opening: Opening
    ) -> tuple[LLMatcher, LLMatcher | None]:
        """The grammars from the first token, and from the end of a thought."""
        thinker, answer = self._thinker, None
        first = f"{_GAP} ({options})"
        if thinker.style:
            bridge = thinker.style.closing.partition(thinker.style.close)[2].strip()
            answer = self._compile(grammar.text(f"{_GAP} {quote(bridge)} ({options})"))
            if thinker.thinks and rendering.think and opening.start == "fresh":
                first = f"{_GAP} ({options} | {quote(thinker.style.open)})"
        if opening.start == "answering" and opening.written:
            reply = self._compile(grammar.text(first)).deep_copy()
            if not reply.consume_tokens(self._encode(opening.written.content)):
                raise RequestError("the text to continue does not fit the schema", "messages")
            return reply, answer
        return self._compile(grammar.text(first)), answer

    def _calls(
        self, grammar: Grammar, format: CallFormat, tools: Sequence[Tool], *, single: bool
    ) -> str:
        def build(target: Grammar, tool: Tool) -> str:
            return format.call_rule(target, tool.name, tool.parameters or {"properties": {}})

        rules = []
        for tool in tools:
            try:
                trial = Grammar()
                if error := LLMatcher.validate_grammar(trial.text(build(trial, tool))):
                    raise SchemaError(_cause(error))
                rules.append(build(grammar, tool))
            except SchemaError as error:
                if tool.strict:
                    message = f"unsupported schema in the tool {tool.name!r}: {error}"
                    raise RequestError(message, "tools") from None
                rules.append(format.call_rule(grammar, tool.name, _ANY_OBJECT))
        return format.calls_rule(grammar, rules, single=single)

    def _compile_anew(self, lark: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._token_trie(), lark, log_level=0, limits=limits)
        if matcher.is_error():
            raise SchemaError(_cause(matcher.get_error()))
        return matcher

    def _token_trie(self) -> LLTokenizer:
        """Built at the first request that needs it, to keep it out of start-up."""
        with self._lock:
            if self._trie is None:
                self._trie = self._build_trie()
            return self._trie

    def _build_trie(self) -> LLTokenizer:
        stops = [token.id for token in self._stop_ids.tokens]
        if not stops:
            raise RequestError("a model that has no stop token cannot follow a schema")
        special = {*stops, *self._escaper.controls.values()}
        tokens = [self._tokenizer.token_bytes(id) for id in range(self._vocabulary)]
        for id, spelling in enumerate(tokens):
            if id in special or not spelling:
                tokens[id] = _SPECIAL + (spelling or f"<[{id}]>".encode())
        source = _TrieSource(tokens, stops[0], self._encode)
        return LLTokenizer(
            TokenizerWrapper(source), eos_token=stops, slices=LLTokenizer.json_slices()
        )

    def _encode(self, text: str) -> list[int]:
        return self._escaper.encode(self._escaper.escape(text), first=False)

    def _all_but(self, banned: Iterable[int]) -> Mask:
        bits = np.zeros(-(-self._vocabulary // 32) * 32, np.uint8)
        bits[: self._vocabulary] = 1
        bits[list(banned)] = 0
        return np.packbits(bits, bitorder="little").view(np.int32)


@dataclass
class _TrieSource:
    """A tokenizer in the shape that llguidance reads."""

    tokens: list[bytes]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


def _cause(error: str) -> str:
    """llguidance follows its message with an excerpt of the grammar."""
    return error.partition("\n")[0].rpartition("failed to compile JSON schema: ")[2]
