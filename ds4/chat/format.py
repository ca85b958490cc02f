"""A model's way of chatting: prompts on the way in, parsed replies on the way out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import chain

from ds4.chat.conversation import Chat, Infill
from ds4.chat.discovery.capabilities import learn_capabilities
from ds4.chat.discovery.thinking import find_thinker
from ds4.chat.encoding.cuts import Cuts
from ds4.chat.encoding.encoder import Encoder
from ds4.chat.encoding.limits import check_total_length
from ds4.chat.grammar.rules import RuleMaker
from ds4.chat.images.families import Family
from ds4.chat.images.placement import ImageFormat
from ds4.chat.infill import find_infill_format
from ds4.chat.output.markers import control_spellings, find_controls, turn_ends
from ds4.chat.output.parser import ReplyParser
from ds4.chat.output.stops import find_stop_ids
from ds4.chat.prompt.builder import PromptBuilder
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.prompt.plan import Prompt, ReplyPlan
from ds4.chat.prompt.rendering import Opening, Renderer, Rendering
from ds4.chat.prompt.repairs import Repairs
from ds4.chat.prompt.replay import CallMemory
from ds4.chat.prompt.template import CHATML_END, Template
from ds4.chat.tokenizer import Tokenizer, whole_characters
from ds4.errors import RequestError


class ChatFormat(PromptBuilder):
    """Learned from a tokenizer and its template at load. Safe to use from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        vocabulary: int,
        think: bool,
        context: int | None = None,
        template: Template | None = None,
        clock: Callable[[], datetime] = datetime.now,
        vision: Family | str = "it has no vision tower",
    ) -> None:
        """`vocabulary` is the width of the logits, and `think` the default for requests.

        A prompt far past `context` is refused before all of it is tokenized. `template`
        replaces the model's own chat template. `vision` is how it takes images, or why it cannot.
        """
        self._vocabulary = vocabulary
        self.template = template = template or Template(tokenizer)
        self.thinker = thinker = find_thinker(template, tokenizer)
        self.capabilities = capabilities = learn_capabilities(template, tokenizer, thinker)
        spellings = control_spellings(tokenizer, template, thinker.style, capabilities)
        self.images, refusal = None, vision if isinstance(vision, str) else ""
        if not isinstance(vision, str):
            self.images = ImageFormat(vision, tokenizer, template)
            spellings |= {vision.placeholder, *vision.markers}
        self._escaper = escaper = Escaper(tokenizer, spellings)
        ends = turn_ends(template, escaper, thinker.style, capabilities)
        self.stop_ids = find_stop_ids(tokenizer, vocabulary, ends)
        self._controls = find_controls(template, escaper, thinker.style, capabilities)
        self.thinks = thinker.thinks
        # The ChatML fallback closes a turn with plain text if the vocabulary has no token for it.
        self._end_text = CHATML_END if template.is_fallback and not ends else ""

        tools = capabilities.tools
        call_token = tokenizer.added.get(tools.format.openers[0]) if tools.format.inline else None
        call_ending = tools.ending
        for stop in self.stop_ids.tokens:
            call_ending = call_ending.partition(stop.text)[0] if stop.text else call_ending
        self.call_memory = CallMemory(tokenizer, escaper)
        renderer = Renderer(
            template,
            thinker,
            capabilities,
            Repairs(template, capabilities),
            escaper,
            self.call_memory,
            call_token,
            call_ending,
            self.images,
        )
        self._rules = RuleMaker(
            tokenizer, thinker, capabilities, escaper, self.stop_ids, vocabulary
        )
        used = template.source + capabilities.sample
        cuts = Cuts(tokenizer, [control for control in escaper.controls if control in used])
        super().__init__(
            tokenizer=tokenizer,
            renderer=renderer,
            encoder=Encoder(tokenizer, cuts),
            thinks_by_default=think,
            context=context,
            clock=clock,
            vision_refusal=refusal,
        )
        self._infill = find_infill_format(tokenizer, escaper)
        self.named_tokens = tokenizer.named
        self.can_infill = self._infill is not None

    def raw_prompt(self, text: str) -> Prompt:
        """Here a control token's spelling is that token."""
        tokens = self.encoder.encode(text, "prompt", self.context, literals=False).tokens
        return Prompt(self.tokenizer.as_document(text, tokens), partial(whole_characters, text))

    def token_prompt(self, tokens: Sequence[int], field: str = "prompt") -> Prompt:
        """Raises a RequestError for an id that the model does not have."""
        last = self._vocabulary - 1
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token <= last:
                cause = f"{field} has token {token}, but ids run from 0 to {last}"
                raise RequestError(cause, field)
        return Prompt(list(tokens), partial(self.decode, tokens))

    def infill_prompt(self, infill: Infill) -> Prompt:
        """Raises a RequestError unless the model `can_infill`."""
        if self._infill is None:
            raise RequestError("this model has no tokens for filling in the middle", "suffix")
        texts = [infill.prefix, infill.suffix, infill.middle, *chain(*infill.files)]
        check_total_length(texts, self.tokenizer, self.context, "prompt")
        text = self._infill.write(infill)
        encoding = self.encoder.encode(text, "prompt", self.context)
        tokens = self.tokenizer.as_document("", encoding.tokens)
        # The other files stay the same while the user types in this one.
        marks = (tokens.index(self._infill.first_id) + 1,) if infill.files else ()
        spell = partial(self._escaper.unescape, text)
        return Prompt(tokens, spell, marks, stop_ids=self._infill.stop_ids)

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = True
    ) -> list[int]:
        """The text may be longer than the context.

        `add_special` adds BOS as a raw prompt gets it. Without `parse_special`, a control token's
        spelling stays text, as it does in a message.
        """
        check_total_length([text], self.tokenizer, self.context, "content")
        text = text if parse_special else self._escaper.escape(text)
        tokens = self.encoder.encode(text, "content", None, literals=not parse_special).tokens
        return self.tokenizer.as_document(text, tokens) if add_special else tokens.tolist()

    def parser(
        self, prompt: Prompt, stop: Sequence[str], *, ignore_eos: bool = False
    ) -> ReplyParser:
        plan = replace(prompt.plan, controls=None) if ignore_eos else prompt.plan
        return ReplyParser(self.tokenizer, plan, stop, self.call_memory)

    def build_token_trie(self) -> None:
        """Does now what the first grammar would otherwise do, which stops every other thread."""
        self._rules.build_token_trie()

    def token_bytes(self, id: int) -> bytes:
        return self.tokenizer.token_bytes(id)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens)

    def _plan(self, chat: Chat, rendering: Rendering, opening: Opening) -> ReplyPlan:
        tools, choice = self.capabilities.tools, chat.tool_choice
        single = not choice.parallel or choice.name is not None or not tools.parallel
        return ReplyPlan(
            start=opening.start,
            style=self.thinker.style,
            controls=self._controls,
            open_thought=opening.open_thought,
            continues=opening.written is not None,
            written=opening.written_text,
            budget=chat.thinking.budget,
            calls=tools.format if rendering.may_call else None,
            tools=chat.tools if rendering.may_call else (),
            single_call=single,
            json_answer=chat.schema is not None,
            rules=self._rules.make(chat, rendering, opening, single_call=single),
            end_text=self._end_text,
        )
