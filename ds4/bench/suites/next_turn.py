"""How soon a conversation's second turn starts, against the same turn with nothing cached."""

import time
from dataclasses import replace

from ds4.bench.client.exchange import Prompt, TimedReply, user
from ds4.bench.figures import show
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Measure, Row, Section
from ds4.bench.suites.tables import (
    CACHED,
    COMPUTED,
    FIRST_TOKEN,
    NO_CACHE_COUNTS,
    PROMPT,
    bar_chart,
    caption,
    headline,
    medians,
    table_row,
)

_QUESTION = "Sum up these notes in one paragraph."
_NO_ANSWER = "No first turn gave an answer to follow up."
_MEASURES = (FIRST_TOKEN, PROMPT, CACHED, COMPUTED)


def follow_up(prompt: Prompt, reply: TimedReply) -> Prompt:
    """The next turn as a chat app sends it: with the answer, and without the reasoning."""
    assert not isinstance(prompt.content, str)
    answer = {"role": "assistant", "content": reply.answer}
    # It asks for a few tokens, as the first may be a marker that shows no text.
    return replace(prompt, content=(*prompt.content, answer, *user("Go on.")), max_tokens=4)


def run(bench: Bench) -> Section:
    pause = bench.plan.pause_seconds
    openings: list[TimedReply] = []
    colds: list[TimedReply] = []
    seconds: dict[float, list[TimedReply]] = {0: [], pause: []}
    for _ in range(bench.plan.repeats):
        for wait, replies in seconds.items():
            bench.announce(f"next turn: {'after a pause' if wait else 'at once'}")
            if opened := _open(bench):
                openings.append(opened[1])
                time.sleep(wait)
                if reply := bench.send(follow_up(*opened), "warmed"):
                    replies.append(reply)
        if opened:
            bench.announce("next turn: cold")
            colds += _cold(bench, *opened)
    rows = [
        table_row("first turn", medians(openings, *_MEASURES)),
        table_row("next, cold", medians(colds, *_MEASURES)),
        table_row("next, at once", medians(seconds[0], *_MEASURES)),
        table_row("next, after a pause", medians(seconds[pause], *_MEASURES)),
    ]
    waits = _by_timing("The next turn starts in", rows, FIRST_TOKEN)
    work = _by_timing("The next turn computes", rows, COMPUTED)
    cold = rows[1].values[FIRST_TOKEN.key]
    detail = f"after a {pause:g} s pause" + (f"; {show(cold, 's')} cold" if cold else "")
    cut = any(reply.finish_reason == "length" for reply in openings)
    return Section(
        suite="next-turn",
        title="Next turn",
        method=f"A unique conversation gets a second message at once, and another gets it after"
        f" {pause:g} s. The cold turn is as long, and opens with text that the server has not"
        " seen." + (" Not every first answer ended before its token limit." if cut else ""),
        row_title="Turn",
        measures=list(_MEASURES),
        rows=rows,
        charts=[
            bar_chart("First token", caption(waits if openings else _NO_ANSWER), rows, FIRST_TOKEN),
            bar_chart(
                "Cached tokens", caption(work or (waits and NO_CACHE_COUNTS)), rows, PROMPT, CACHED
            ),
        ],
        headlines=headline(FIRST_TOKEN, rows[-1], detail, "Next turn"),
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


def _cold(bench: Bench, prompt: Prompt, reply: TimedReply) -> list[TimedReply]:
    """The next turn of a conversation as long, with the same answer, that no cache has seen."""
    unseen = bench.chat(bench.plan.conversation_tokens, 0, think=prompt.think, question=_QUESTION)
    return bench.fresh(follow_up(replace(prompt, content=unseen.content), reply), any_drafts=True)


def _by_timing(lead: str, rows: list[Row], measure: Measure) -> str:
    cold, *warm = (row.values[measure.key] for row in rows[1:])
    pairs = zip(warm, ("when sent at once", "after a pause"), strict=True)
    parts = [f"{show(value, measure.unit)} {when}" for value, when in pairs if value is not None]
    against = "" if cold is None else f", against {show(cold, measure.unit)} cold"
    return f"{lead} {' and '.join(parts)}{against}." if parts else ""
