"""How the first token and the rates change as the prompt grows."""

from ds4.bench.client.exchange import TimedReply
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Headline, Row, Section
from ds4.bench.suites.tables import (
    DECODE,
    FIRST_TOKEN,
    PREFILL,
    PROMPT,
    caption,
    headline,
    left_out,
    log_chart,
    medians,
    series,
    table_row,
    trend,
    variant,
    variants,
)

_FRESH = (PROMPT, FIRST_TOKEN, PREFILL, DECODE)
_WARMED = (FIRST_TOKEN, DECODE)


def run(bench: Bench) -> Section:
    rows = [_measure(bench, tokens) for tokens in bench.plan.prompt_lengths]
    first = series(rows, PROMPT, FIRST_TOKEN)
    decode = series(rows, PROMPT, DECODE, "right", dashed=True)
    prefill = series(rows, PROMPT, PREFILL)
    trends = caption(
        trend("The first token", first), trend("Decode", decode), left_out(rows, DECODE)
    )
    return Section(
        suite="length",
        title="Prompt length",
        method="Unique prompts, one at a time. The warmed columns come from sending the last"
        " prompt again, and count toward nothing else.",
        row_title="Size",
        measures=[*_FRESH, *(variant(measure, "warmed") for measure in _WARMED)],
        rows=rows,
        charts=[
            log_chart("First token and decode rate", trends, "prompt tokens", first, decode),
            log_chart("Prefill rate", caption(trend("Prefill", prefill)), "prompt tokens", prefill),
        ],
        headlines=_headlines(rows),
    )


def _measure(bench: Bench, tokens: int) -> Row:
    bench.announce(f"prompt length: {tokens:,} tokens")
    fresh: list[TimedReply] = []
    for _ in range(bench.plan.repeats):
        prompt = bench.chat(tokens, bench.plan.reply_tokens)
        fresh += bench.fresh(prompt)
    again = bench.send(prompt, "warmed") if fresh else None
    warmed = medians([again] if again else [], *_WARMED)
    return table_row(f"{tokens:,}", medians(fresh, *_FRESH) | variants(warmed, "warmed"))


def _headlines(rows: list[Row]) -> list[Headline]:
    found = []
    # A short prompt's prefill is mostly overhead, so that figure comes from the longest.
    for measure, position in ((DECODE, 0), (FIRST_TOKEN, 0), (PREFILL, -1)):
        known = [row for row in rows if row.values[measure.key] is not None]
        if known := [row for row in known if measure.key not in row.marks] or known:
            row = known[position]
            found += headline(measure, row, f"{row.values[PROMPT.key]:,.0f}-token prompt")
    return found
