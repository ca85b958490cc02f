"""How soon a conversation's second turn starts, and how much of it the server had cached."""

import time
from dataclasses import replace

from ds4.bench.client.exchange import Prompt, TimedReply, user
from ds4.bench.figures import show
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Row, Section, Unit
from ds4.bench.suites.tables import (
    CACHED,
    FIRST_TOKEN,
    NO_FIGURES,
    PROMPT,
    bar_chart,
    medians,
)

_QUESTION = "Sum up these notes in one paragraph."
_MEASURES = (FIRST_TOKEN, PROMPT, CACHED)


def follow_up(prompt: Prompt, reply: TimedReply) -> Prompt:
    """The next turn as a chat app sends it: with the answer, and without the reasoning."""
    assert not isinstance(prompt.content, str)
    answer = {"role": "assistant", "content": reply.answer}
    # It asks for a few tokens, as the first may be a marker that shows no text.
    return replace(prompt, content=(*prompt.content, answer, *user("Go on.")), max_tokens=4)


def run(bench: Bench) -> Section:
    pause = bench.plan.pause_seconds
    openings: list[TimedReply] = []
    seconds: dict[float, list[TimedReply]] = {0: [], pause: []}
    for _ in range(bench.plan.repeats):
        for wait, replies in seconds.items():
            bench.announce(f"next turn: {'after a pause' if wait else 'at once'}")
            if opened := _open(bench):
                openings.append(opened[1])
                time.sleep(wait)
                if reply := bench.send(follow_up(*opened), "warmed"):
                    replies.append(reply)
    rows = [
        Row(label="first turn", values=medians(openings, *_MEASURES)),
        Row(label="next, at once", values=medians(seconds[0], *_MEASURES)),
        Row(label="next, after a pause", values=medians(seconds[pause], *_MEASURES)),
    ]
    cut = any(reply.finish_reason == "length" for reply in openings)
    return Section(
        suite="next-turn",
        title="Next turn",
        method=f"A unique conversation gets a second message at once, and another gets it after"
        f" {pause:g} s. Second turns are warmed by design."
        + (" Not every first answer ended before its token limit." if cut else ""),
        row_title="Turn",
        measures=list(_MEASURES),
        rows=rows,
        charts=[
            bar_chart("First token", _waits(rows), rows, FIRST_TOKEN),
            bar_chart("Cached tokens", _reuse(rows), rows, PROMPT, CACHED),
        ],
    )


def _open(bench: Bench) -> tuple[Prompt, TimedReply] | None:
    """A first turn with an answer. It thinks, unless the thinking uses up the limit."""
    plan = bench.plan
    for think in (True, False):
        prompt = bench.chat(
            plan.conversation_tokens, plan.thinking_tokens, think=think, question=_QUESTION
        )
        prompt = replace(
            prompt, ignore_eos=False, thinking_budget=plan.reply_tokens * think or None
        )
        replies = bench.fresh(prompt)
        if not replies:
            break
        if replies[0].answer.strip():
            return prompt, replies[0]
    return None


def _waits(rows: list[Row]) -> str:
    first, *waits = (row.values[FIRST_TOKEN.key] for row in rows)
    if not (text := _by_timing(waits, "s")):
        return NO_FIGURES
    return f"The next turn starts in {text}. The first turn took {show(first, 's')}."


def _reuse(rows: list[Row]) -> str:
    counts = [(row.values[PROMPT.key], row.values[CACHED.key]) for row in rows[1:]]
    left = [None if total is None or cached is None else total - cached for total, cached in counts]
    if text := _by_timing(left, "tokens"):
        return f"The next turn prefills {text}."
    answered = any(total for total, _ in counts)
    return "The server does not report cached tokens." if answered else NO_FIGURES


def _by_timing(values: list[float | None], unit: Unit) -> str:
    pairs = zip(values, ("when sent at once", "after a pause"), strict=True)
    return " and ".join(f"{show(value, unit)} {when}" for value, when in pairs if value is not None)
