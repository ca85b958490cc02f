"""Finds where later prompts are likely to leave this one, mostly without rendering them.

A sequel is a likely later prompt, and a mark is the token at which it leaves this prompt. At
load, ds4 renders short stand-in chats and their sequels, and notes the template's own text around
each parting as a landmark. A request's marks then come from searching its one rendering for those
landmarks. Only if a landmark is missing is the sequel rendered.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal

from cachetools import LRUCache, cached

from ds4.chat.conversation import Chat, Message, Role, Thinking, Tool, ToolCall, ToolChoice
from ds4.chat.discovery import probes
from ds4.chat.encoding.encoder import Encoder, Encoding
from ds4.chat.prompt.prediction.landmarks import Landmark, learn_landmark
from ds4.chat.prompt.rendering import Renderer, Rendering
from ds4.errors import RequestError

ODD = "§"
"""Text that hardly any real message starts with."""

Sequel = Literal["restart", "answer", "call"]
"""Another chat with the same system message and tools, or this one after an answer or a call."""

_MOST_SHAPES = 128


def render_sequel(rendering: Rendering, sequel: Sequel) -> str:
    """A sequel holds no reasoning, which makes it leave the prompt soonest."""
    if sequel == "restart":
        return rendering.restarted_with(Message("user", ODD))
    if sequel == "answer":
        pending = [result for turn in rendering.messages[-1:] for result in results(turn, ODD)]
        return rendering.followed_by(*pending, Message("assistant", ODD), Message("user", ODD))
    call = Message("assistant", tool_calls=(ToolCall("0" * 9, rendering.tools[0].name, "{}"),))
    return rendering.followed_by(call, *results(call, ODD))


def results(turn: Message, text: str) -> list[Message]:
    """A result for each of a turn's calls."""
    return [Message("tool", text, tool_call_id=call.id, name=call.name) for call in turn.tool_calls]


@dataclass(frozen=True, kw_only=True)
class _Shape:
    """What a template may go by when it rewrites a chat. Chats of one shape share landmarks."""

    think: bool
    opens_thought: bool
    system: bool
    earlier_turn: bool
    """The chat holds an answer before its last message."""
    tools: bool
    may_call: bool
    loop: Literal["none", "plain", "reasoned"]
    """The tool loop since the user's last message, and whether it holds reasoning."""
    last_role: Role | None = None
    """Set if the last message is neither the user's nor a tool's."""
    written: tuple[bool, bool] | None = None
    """Whether a reply that is to be continued has text, and whether it has reasoning."""
    options_digest: bytes = b""
    options: dict[str, Any] = field(default_factory=dict, compare=False)


class MarkFinder:
    """Safe to use from several threads."""

    def __init__(
        self, renderer: Renderer, encoder: Encoder, render: Callable[[Chat, bool], Rendering]
    ) -> None:
        """`render` takes a chat and whether to think by default."""
        self._controls, self._encoder, self._render = renderer.escaper.any_control, encoder, render
        known = LRUCache[_Shape, dict[Sequel, Landmark]](_MOST_SHAPES)
        # The key has the digest of a request's options, which may themselves be large.
        remember = cached(known, lambda shape: replace(shape, options={}), threading.Lock())
        self._landmarks_of = remember(self._learn_landmarks)
        for shape in _common_shapes(renderer):
            self._landmarks_of(shape)

    def of_prompt(self, rendering: Rendering, encoding: Encoding) -> tuple[int, ...]:
        """The marks of a prompt that waits for its reply, in ascending order."""
        landmarks = self._landmarks_of(_shape_of(rendering))
        return self._marks(rendering, encoding, _sequels(rendering), landmarks)

    def of_prefix(self, rendering: Rendering, encoding: Encoding) -> tuple[int, ...]:
        """The marks of a prediction. `encoding` is the rendering followed by a next message."""
        in_loop = bool(rendering.messages[-1].tool_calls)
        wanted = ("restart", "answer") if in_loop else ("restart",)
        sequels = [sequel for sequel in _sequels(rendering) if sequel in wanted]
        landmarks = {}
        if in_loop:  # With its results, the chat has the shape of a prompt.
            shape = replace(_shape_of(rendering), last_role=None, opens_thought=False)
            landmarks = self._landmarks_of(shape)
        return self._marks(rendering, encoding, sequels, landmarks)

    def _marks(
        self,
        rendering: Rendering,
        encoding: Encoding,
        sequels: list[Sequel],
        landmarks: dict[Sequel, Landmark],
    ) -> tuple[int, ...]:
        text, marks = encoding.text, set()
        for sequel in sequels:
            landmark = landmarks.get(sequel)
            with suppress(RequestError):  # A sequel that the template refuses will not come.
                if landmark and (end := landmark.find(text, rendering.first_text)) is not None:
                    other = text[:end] + landmark.sequel_text
                else:
                    other = render_sequel(rendering, sequel)
                marks.add(self._encoder.shared(encoding, other))
        return tuple(sorted(marks - {0}))

    def _learn_landmarks(self, shape: _Shape) -> dict[Sequel, Landmark]:
        landmarks = {}
        with suppress(RequestError):
            rendering = self._render(_stand_in(shape), shape.think)
            text = rendering.opening().text
            for sequel in _sequels(rendering):
                other = render_sequel(rendering, sequel)
                if landmark := learn_landmark(text, other, rendering.first_text, self._controls):
                    landmarks[sequel] = landmark
        return landmarks


def _sequels(rendering: Rendering) -> list[Sequel]:
    sequels: list[Sequel] = ["answer", "call"] if rendering.may_call else ["answer"]
    if rendering.tools or any(message.role == "system" for message in rendering.messages[:1]):
        sequels.append("restart")
    return sequels


def _shape_of(rendering: Rendering) -> _Shape:
    steps, written, options = rendering.open_steps(), rendering.written, rendering.options
    last_role = rendering.messages[-1].role if rendering.messages else None
    return _Shape(
        think=rendering.think,
        opens_thought=rendering.opens_thought,
        system=rendering.has_system,
        earlier_turn=any(
            m.role == "assistant" and not m.tool_calls for m in rendering.messages[:-1]
        ),
        tools=bool(rendering.tools),
        may_call=rendering.may_call,
        loop="reasoned" if any(steps) else "plain" if steps else "none",
        last_role=None if last_role in ("user", "tool") else last_role,
        written=(bool(written.content), bool(written.reasoning)) if written else None,
        options_digest=hashlib.sha256(ascii(options).encode()).digest() if options else b"",
        options=options,
    )


def _common_shapes(renderer: Renderer) -> Iterator[_Shape]:
    thinker = renderer.thinker
    modes = [(True, False), (False, False)]
    modes += [(True, True)] if thinker.thinks and not thinker.prompt_opener else []
    for (think, opens_thought), system, earlier_turn in product(
        modes, (False, True), (False, True)
    ):
        shape = _Shape(
            think=think,
            opens_thought=opens_thought,
            system=system,
            earlier_turn=earlier_turn,
            tools=True,
            may_call=True,
            loop="none",
        )
        yield from (shape, replace(shape, loop="plain"), replace(shape, loop="reasoned"))
        yield replace(shape, tools=False, may_call=False)


def _stand_in(shape: _Shape) -> Chat:
    """A chat of this shape. A loop has two steps, so that a landmark must tell them apart."""

    def step(number: int, reasoning: str | None) -> list[Message]:
        call = ToolCall(f"probe000{number}", probes.NAME, f'{{"{probes.KEY}": "{probes.VALUE}"}}')
        turn = Message("assistant", reasoning=reasoning, tool_calls=(call,))
        return [turn, *results(turn, probes.RESULT)]

    messages = [Message("system", probes.RULES)] if shape.system else []
    if shape.earlier_turn:
        messages += [Message("user", probes.QUESTION), *(step(0, probes.THOUGHT) * shape.tools)]
        messages += [Message("assistant", probes.ANSWER, probes.THOUGHT)]
    messages += [Message("user", probes.FOLLOW_UP)]
    if shape.loop != "none":
        reasoning = probes.THOUGHT if shape.loop == "reasoned" else None
        messages += [*step(1, reasoning), *step(2, reasoning)]
    if shape.last_role:
        messages.append(Message(shape.last_role, probes.ANSWER))
    if shape.written:
        has_text, has_reasoning = shape.written
        messages.append(
            Message("assistant", probes.ANSWER * has_text, probes.THOUGHT * has_reasoning or None)
        )
    return Chat(
        tuple(messages),
        tools=(Tool(**probes.TOOL["function"]),) * shape.tools,
        tool_choice=ToolChoice("auto" if shape.may_call else "none"),
        thinking=Thinking(True if shape.opens_thought else None),
        template_options=shape.options,
        continue_last=shape.written is not None,
    )
