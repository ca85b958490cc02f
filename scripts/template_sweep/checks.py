"""The conversations. Each reply is cut from the template's own rendering of that turn."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from ds4.chat.conversation import Chat, Message, Tool
from ds4.chat.discovery.markup import TAG, common_start
from ds4.errors import Ds4Error
from scripts.template_sweep.vocabulary import model_for
from tests.chat.replies import call, extend, meaning
from tests.chat.vendors import Model

RULES, QUESTION, FOLLOW_UP = "Keep it short.", "How is Oslo today?", "And tomorrow?"
THOUGHT, ANSWER = "They want a forecast.", "Mild, with some rain."
FORECAST = Tool(
    "get_forecast",
    "Looks the weather up.",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "description": "How many."},
            "exact": {"type": "boolean", "description": "No rounding."},
            "hours": {"type": "array", "items": {"type": "number"}, "description": "Which."},
        },
        "required": ["city"],
    },
)
ROUNDS = (
    (
        call("get_forecast", "call_aaaaaaaaaaaa", city="Tromsø, Norway", days=3, exact=True),
        call("get_forecast", "call_bbbbbbbbbbbb", city="42", hours=[6, 7.5]),
    ),
    (call("get_forecast", "call_cccccccccccc", city='Say "hi"\non two lines'),),
)
_OPENING = Chat((Message("system", RULES), Message("user", QUESTION)))


class CheckError(Exception):
    """A check failed. The message is short enough for a table's cell."""


@dataclass(frozen=True)
class Result:
    failures: dict[str, str]
    """Why each check failed, by the check's name."""
    thinking: str = ""
    calls: str = ""
    origin: str = ""
    keeps_loop: bool = False
    """Each prompt of the tool loop began with the one before it and all that was sampled."""


def sweep(template: str) -> Result:
    try:
        model = model_for(template)
    except Ds4Error as error:
        return Result(dict.fromkeys(CHECKS, f"refused at load: {error}"))
    failures, outcomes = {}, {}
    for name, check in CHECKS.items():
        try:
            outcomes[name] = check(model)
        except (CheckError, Ds4Error) as error:
            failures[name] = str(error)
    thinker, tools = model.format.thinker, model.format.capabilities.tools
    return Result(
        failures,
        thinking=f"{thinker.style.open} … {thinker.style.close}" if thinker.thinks else "",
        calls=" ".join(tools.format.example("f", "k", "v", "id").split()),
        origin=tools.origin,
        keeps_loop=bool(outcomes.get("tool loop")),
    )


def check_chat(model: Model) -> None:
    answer = Message("assistant", ANSWER)
    text = model.format.prompt(extend(_OPENING, answer, Message("user", FOLLOW_UP))).text
    for part in (RULES, QUESTION, ANSWER, FOLLOW_UP):
        _expect(part in text, f"the prompt lacks {part!r}")
    reply, _ = _play(model, _OPENING, answer)
    _expect(reply.content.strip() == ANSWER, f"the answer is read as {reply.content!r}")


def check_thinking(model: Model) -> None:
    if model.format.thinks:
        reply, _ = _play(model, _OPENING, Message("assistant", ANSWER, THOUGHT))
        found = (reply.reasoning, reply.content.strip())
        _expect(found == (THOUGHT, ANSWER), f"the thought and answer are read as {found!r}")


def check_tool_loop(model: Model) -> bool:
    """Returns whether each prompt extended the tokens before it."""
    chat, extends = replace(_OPENING, tools=(FORECAST,)), True
    _expect(FORECAST.description in model.format.prompt(chat).text, "the tools are not listed")
    parallel = model.format.capabilities.tools.parallel
    for number, calls in enumerate(ROUNDS):
        thought = THOUGHT if model.format.thinks else None
        turn = Message("assistant", "", thought, calls if parallel else calls[:1])
        reply, computed = _play(model, chat, turn)
        _expect(_calls(reply) == meaning(turn), f"the calls are read as {_calls(reply)!r}")
        _expect(not reply.content.strip(), f"the calls leave the text {reply.content!r}")
        results = [
            Message("tool", f"Result {number}.{rank}", tool_call_id=each.id)
            for rank, each in enumerate(reply.tool_calls)
        ]
        predicted = model.format.next_prefix(chat, reply)
        chat = extend(chat, reply, *results)
        prompt = model.format.prompt(chat)
        _expect(all(each.content in prompt.text for each in results), "a result is not rendered")
        _expect("Tromsø" in prompt.text or r"Troms\u00f8" in prompt.text, "a call is not rendered")
        _expect(_begins(prompt.tokens, predicted), "the prompt after a call is mispredicted")
        extends &= prompt.tokens[: len(computed)] == computed
    reply, _ = _play(model, chat, Message("assistant", ANSWER))
    _expect(reply.content.strip() == ANSWER, f"the last answer is read as {reply.content!r}")
    return extends


def check_next_prefix(model: Model) -> None:
    reply = Message("assistant", ANSWER, THOUGHT if model.format.thinks else None)
    predicted = model.format.next_prefix(_OPENING, reply)
    later = extend(_OPENING, replace(reply, reasoning=None), Message("user", FOLLOW_UP))
    _expect(_begins(model.format.prompt(later).tokens, predicted), "it is mispredicted")
    _expect(ANSWER in predicted.text, "it ends before the answer")


CHECKS: dict[str, Callable[[Model], object]] = {
    "chat": check_chat,
    "thinking": check_thinking,
    "tool loop": check_tool_loop,
    "next prefix": check_next_prefix,
}


def _play(model: Model, chat: Chat, turn: Message) -> tuple[Message, list[int]]:
    """What ds4 reads when the model writes this turn, and all tokens up to the turn's end."""
    prompt = model.format.prompt(chat)
    text = _as_written(model, chat, replace(turn, reasoning=None), prompt.text)
    style = model.format.thinker.style
    if style and (turn.reasoning or prompt.plan.start == "thinking"):
        text = _with_thought(model, chat, turn, prompt, text)
    parser, tokens = model.format.parser(prompt, ()), model.encode(text)
    for token in tokens:
        parser.push(token)
        if parser.done:
            break
    parser.finish(True)
    return parser.message(), [*prompt.tokens, *tokens]


def _as_written(model: Model, chat: Chat, turn: Message, prompt: str) -> str:
    """The turn as the history has it, from where it leaves the prompt up to a stop token."""
    more = [Message("tool", "§", tool_call_id=each.id) for each in turn.tool_calls]
    later = model.format.prompt(extend(chat, turn, *(more or [Message("user", "§")]))).text
    # Some templates move the system message or the tools to the last user message.
    anchor = chat.messages[-1].content
    prompt, later = prompt.rpartition(anchor)[2], later.rpartition(anchor)[2].partition("§")[0]
    text = _after_header(model, prompt, later)
    if not turn.tool_calls:
        _expect(ANSWER in text, "the template drops the answer")
        text = text[: text.index(ANSWER) + len(ANSWER)]
    style = model.format.thinker.style
    if style and not turn.reasoning and not style.answer_header:
        text = text.rpartition(style.close)[2]  # The history's empty thought was not sampled.
    stops = [text.find(stop.text) for stop in model.format.stop_ids.tokens if stop.text in text]
    if stops or not turn.tool_calls:
        return text[: min(stops, default=None)]
    # No token ends the turn in the history, so the model's would come right after its calls.
    format = model.format.capabilities.tools.format
    end = (format.section_close or format.close).strip() or "}"
    return text[: text.rfind(end) + len(end)]


def _after_header(model: Model, prompt: str, later: str) -> str:
    """What follows the reply's header in a later prompt, whose text before it may differ."""
    style = model.format.thinker.style
    header = (prompt.partition(style.open)[0] if style else prompt).rstrip()
    tags = list(re.finditer(TAG, header))
    if tags and not later.startswith(header):
        start = tags[-1].start()
        if (moved := later.find(header[start:])) >= 0:
            prompt, later = prompt[start:], later[moved:]
    return later.removeprefix(common_start(prompt, later))


def _with_thought(model, chat, turn, prompt, rest: str) -> str:
    """The turn after a thought: as the template writes it, or else with the markers learned."""
    if turn.reasoning and turn.tool_calls:
        written = _as_written(model, chat, turn, prompt.text)
        if THOUGHT in written:
            return written
    style = model.format.thinker.style
    opener = "" if prompt.plan.start == "thinking" else style.open
    return opener + (turn.reasoning or "") + style.end(may_call=True) + rest


def _calls(reply: Message) -> list[tuple[str, object]]:
    try:
        return meaning(reply)
    except json.JSONDecodeError:
        return [(each.name, each.arguments) for each in reply.tool_calls]


def _begins(tokens, prefix) -> bool:
    return prefix is not None and tokens[: len(prefix.tokens)] == prefix.tokens


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)
