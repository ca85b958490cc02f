"""One question with thinking on and off."""

from dataclasses import replace

from ds4.bench.client.exchange import TimedReply
from ds4.bench.figures import show
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Chart, Finding, Row, Section
from ds4.bench.suites.tables import (
    DECODE,
    FIRST_TOKEN,
    GENERATED,
    TOTAL,
    caption,
    left_out,
    medians,
    series,
    table_row,
)

_QUESTION = "A train leaves at 9:40 and arrives at 13:05. How many minutes does the trip take?"
_MEASURES = (TOTAL, GENERATED, DECODE, FIRST_TOKEN)


def run(bench: Bench) -> Section:
    on: list[TimedReply] = []
    off: list[TimedReply] = []
    limit = bench.plan.thinking_tokens
    section = Section(
        suite="thinking",
        title="Thinking",
        method="The same question after a unique number, answered to its natural end.",
        row_title="Thinking",
        measures=list(_MEASURES),
        rows=[],
        charts=[],
    )
    for _ in range(bench.plan.repeats):
        for think, replies in ((True, on), (False, off)):
            bench.announce(f"thinking: {'on' if think else 'off'}")
            prompt = bench.chat(0, limit, think=think, question=_QUESTION)
            replies += bench.fresh(replace(prompt, ignore_eos=False))
    thought = {any(reply.thought for reply in replies) for replies in (on, off)}
    if on and off and thought == {False}:
        about = "Left out: the model showed no reasoning, with thinking on or off."
        return section.model_copy(update={"about": about})
    if on and off and thought == {True}:
        text = "The thinking switch changed nothing: the model reasoned both times."
        about = "Left out: the model's thinking could not be switched off."
        finding = Finding(code="idle-switch", text=text)
        return section.model_copy(update={"about": about, "findings": [finding]})

    rows = [table_row("on", medians(on, *_MEASURES)), table_row("off", medians(off, *_MEASURES))]
    cut = any(reply.finish_reason == "length" for reply in on + off)
    chart = Chart(
        title="Time and tokens",
        sentence=caption(
            _cost(*rows) if on and off else "",
            f"Not every reply had ended at the limit of {limit:,} tokens." if cut else "",
            left_out(rows, TOTAL),
        ),
        categories=["thinking on", "thinking off"],
        series=[series(rows, None, TOTAL), series(rows, None, GENERATED, "right")],
    )
    return section.model_copy(update={"rows": rows, "charts": [chart]})


def _cost(on: Row, off: Row) -> str:
    def spent(row: Row) -> str:
        seconds, tokens = row.sound(TOTAL.key), show(row.values[GENERATED.key], "tokens")
        return f"{show(seconds, 's')} for {tokens}" if seconds else tokens

    return f"The reply takes {spent(on)} with thinking on, and {spent(off)} with it off."
