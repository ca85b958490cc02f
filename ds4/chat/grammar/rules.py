"""Compiles what a request demands of its reply into llguidance grammars."""

from collections.abc import Callable, Iterable

from llguidance import LLMatcher

from ds4.allocator import return_freed_memory
from ds4.cancellation import check_cancelled
from ds4.chat.conversation import Chat, Tool
from ds4.chat.discovery.capabilities import TemplateCapabilities
from ds4.chat.grammar.compiler import Compiler, schema_error
from ds4.chat.grammar.constraint import Rules
from ds4.chat.grammar.inputs import InputRule
from ds4.chat.grammar.lark import Grammar, Schema, SchemaError, Slot, input_text, quote
from ds4.chat.grammar.limits import GrammarBudget, check_grammar_length
from ds4.chat.grammar.masks import token_mask
from ds4.chat.grammar.simplify import candidates
from ds4.chat.output.markers import reply_markers
from ds4.chat.output.stops import StopIds
from ds4.chat.output.thinking import Thinker
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.prompt.rendering import Opening, Rendering
from ds4.chat.tokenizer import Tokenizer
from ds4.chat.tools.library import LibraryCalls
from ds4.errors import RequestError

_GAP = r"/[ \n]{1,4}/?"
"""Whitespace around markers. It is bounded so that a weak model cannot write it for ever."""
_ANY_OBJECT = {"type": "object"}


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
        self._thinker, self._format = thinker, capabilities.tools.format
        self._stop_ids, self._vocabulary = stop_ids, vocabulary
        # Grammars take a reply's own markers as text, as the reader does.
        markup = "".join(reply_markers(thinker.style, capabilities))
        controls = Escaper(tokenizer, [text for text in escaper.controls if text not in markup])
        stops = [token.id for token in stop_ids.tokens]
        self._compiler = Compiler(tokenizer, controls, stops, vocabulary)

    def build_token_trie(self) -> None:
        if self._stop_ids.tokens:
            return_freed_memory()
            self._compiler.vocabulary()
            return_freed_memory()

    def make(
        self, chat: Chat, rendering: Rendering, opening: Opening, *, single_call: bool
    ) -> Rules | None:
        """None if the reply is free. Raises RequestError for what cannot be enforced."""
        choice = chat.tool_choice
        required = choice.mode == "required"
        demands = required or chat.schema is not None
        banned = list(self._stop_ids.ids) if demands else []
        if rendering.banned_token is not None:
            banned.append(rendering.banned_token)

        grammar, budget = Grammar(), GrammarBudget()
        calls = answer = reply = None
        options: list[str] = []
        inputs: list[InputRule] = []
        if chat.schema is not None and not required:
            try:
                budget.add_schema(chat.schema)
                schema = _first_enforceable(
                    candidates(chat.schema, strict=chat.strict_schema), Grammar.json
                )
                content = grammar.json(schema)
                self._compiler.compile(grammar.text(content))
            except SchemaError as error:
                raise RequestError(f"unsupported schema: {error}", "response_format") from None
            style = self._thinker.style
            header = style.answer_header if style and opening.start != "answering" else ""
            options.append(f"{quote(header)} {content}")
        # mlx-lm's parsers have no grammar. Agents work with them if a custom tool's is only shown.
        has_grammar = not isinstance(self._format, LibraryCalls)
        bound = any(tool.strict or (tool.grammar and has_grammar) for tool in chat.tools)
        if rendering.may_call and (demands or bound):
            tools = [tool for tool in chat.tools if choice.name in (None, tool.name)]
            rules = [self._call_rule(grammar, tool, required, inputs, budget) for tool in tools]
            rule = self._format.calls_rule(grammar, rules, single=single_call)
            calls = self._compiler.compile(grammar.text(rule))
            options.append(rule)
        if demands:
            reply, answer = self._whole_reply(grammar, " | ".join(options), rendering, opening)
        if not (demands or calls or banned):
            return None
        return Rules(
            vocabulary=self._compiler.vocabulary() if demands or calls else None,
            reply=reply,
            answer=answer,
            calls=calls,
            inputs=tuple(inputs),
            elsewhere=token_mask(banned, self._vocabulary, inverted=True) if banned else None,
        )

    def _whole_reply(
        self, grammar: Grammar, options: str, rendering: Rendering, opening: Opening
    ) -> tuple[LLMatcher, LLMatcher | None]:
        """The grammars from the first token, and from the end of a thought."""
        thinker, answer = self._thinker, None
        first = f"{_GAP} ({options})"
        if thinker.style:
            bridge = thinker.style.closing.partition(thinker.style.close)[2].strip()
            answer = self._compiler.compile(grammar.text(f"{_GAP} {quote(bridge)} ({options})"))
            if thinker.thinks and rendering.think and opening.start == "fresh":
                first = f"{_GAP} ({options} | {quote(thinker.style.open)})"
        if opening.start == "answering" and opening.written:
            reply = self._compiler.compile(grammar.text(first)).deep_copy()
            if not reply.consume_tokens(
                self._compiler.vocabulary().encode(opening.written.content)
            ):
                raise RequestError("the text to continue does not fit the schema", "messages")
            return reply, answer
        return self._compiler.compile(grammar.text(first)), answer

    def _call_rule(
        self,
        grammar: Grammar,
        tool: Tool,
        required: bool,
        inputs: list[InputRule],
        budget: GrammarBudget,
    ) -> str:
        """The rule for a call of `tool`. If the tool has a grammar, that is added to `inputs`."""

        def build(target: Grammar, parameters: Schema) -> str:
            return self._format.call_rule(target, tool.name, parameters)

        try:
            if tool.grammar is not None:
                budget.add_input_grammar(tool.grammar.definition)
                slots = self._compiler.vocabulary().slots
                if len(inputs) == len(slots):
                    raise RequestError(f"at most {len(slots)} tools can have a grammar", "tools")
                slot = slots[len(inputs)]
                properties = {"input": {"type": "string", "slot": Slot(slot)}}
                rule = build(grammar, {"properties": properties, "required": ["input"]})
                matcher = self._compiler.compile(input_text(tool.grammar))
                spelling = self._compiler.spelling(grammar.slot_ends[slot])
                inputs.append(InputRule(slot, matcher, spelling))
                return rule
            if not (tool.strict or required):
                return build(grammar, _ANY_OBJECT)
            budget.add_schema(tool.parameters or {})
            schemas = candidates(tool.parameters or {"properties": {}}, strict=tool.strict)
            return build(grammar, _first_enforceable(schemas, build))
        except SchemaError as error:
            if not (tool.strict or tool.grammar):
                return build(grammar, _ANY_OBJECT)
            what = "grammar" if tool.grammar else "schema"
            message = f"unsupported {what} in the tool {tool.name!r}: {error}"
            raise RequestError(message, "tools") from None


def _first_enforceable(
    schemas: Iterable[Schema], build: Callable[[Grammar, Schema], str]
) -> Schema:
    """The first schema for which `build` makes a valid rule. Else raises the last one's error."""
    failure = SchemaError("there is no schema")
    for schema in schemas:
        check_cancelled()
        try:
            trial = Grammar()
            check_grammar_length(lark := trial.text(build(trial, schema)))
            if not (report := LLMatcher.validate_grammar(lark)):
                return schema
            failure = schema_error(report)
        except SchemaError as error:
            failure = error
    raise failure
