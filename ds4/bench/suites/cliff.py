"""Whether a thinking chat pays for cache work that a plain completion does not."""

from ds4.bench.client.exchange import TimedReply
from ds4.bench.figures import number, show
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Finding, Measure, Row, Section, Series
from ds4.bench.suites.tables import (
    PREFILL,
    TAIL,
    WALL_RATE,
    Figure,
    caption,
    left_out,
    log_chart,
    medians,
    series,
    table_row,
    trend,
    variant,
    variants,
)

_CONTEXT = Measure(key="context", label="Context", unit="tokens")
_MEASURES = (WALL_RATE, PREFILL, TAIL)
_X = "context tokens"
_ROUTES = ("chat", "completions")

# A final wait is a stall when a person would notice it, and a few slow tokens do not explain it.
_STALL_SECONDS = 0.25
_STALL_TOKENS = 4


def run(bench: Bench) -> Section:
    rows, thought = [], False
    for context in bench.plan.cliff_contexts:
        chats, completions = _measure(bench, context)
        thought |= any(reply.thought for reply in chats)
        values = {_CONTEXT.key: Figure(context)}
        for route, replies in zip(_ROUTES, (chats, completions), strict=True):
            values |= variants(medians(replies, *_MEASURES), route)
            values[f"{route}_stalled"] = Figure(bool(replies) and all(map(_stalled, replies)))
        rows.append(table_row(f"{context:,}", values))
    rate, prefill, tail = (_lines(rows, measure) for measure in _MEASURES)
    omitted = left_out(rows, *(variant(WALL_RATE, route) for route in _ROUTES))
    plain = "" if thought else "The model showed no reasoning, so this compares a plain chat."
    ratio = caption(_worst_ratio(*rate), omitted, plain if tail[0].points else "")
    return Section(
        suite="cliff",
        title="The cliff",
        about="The cliff is a fall in a thinking chat's speed as its context grows, on a server"
        " that rebuilds its cache without the reasoning before it ends the response.",
        method="A thinking chat cut off by max_tokens, against /v1/completions. Generation is"
        " timed from the first token to the end of the response, so it includes the final wait.",
        row_title="Context",
        measures=[variant(measure, route) for measure in _MEASURES for route in _ROUTES],
        rows=rows,
        charts=[
            log_chart("Generation by wall clock", ratio, _X, *rate),
            log_chart(
                "Wait after the last token", caption(trend("Chat's final wait", tail[0])), _X, *tail
            ),
            log_chart("Prompt rate", caption(trend("Chat's prefill", prefill[0])), _X, *prefill),
        ],
        findings=_stalls(rows),
    )


def _measure(bench: Bench, context: int) -> tuple[list[TimedReply], list[TimedReply]]:
    bench.announce(f"the cliff: {context:,} tokens")
    chats, completions = [], []
    for _ in range(bench.plan.repeats):
        chats += bench.fresh(bench.chat(context, bench.plan.reply_tokens, think=True))
        completions += bench.fresh(bench.completion(context, bench.plan.reply_tokens))
    return chats, completions


def _stalled(reply: TimedReply) -> bool:
    explained = _STALL_TOKENS / reply.decode_rate if reply.decode_rate else 0
    return reply.tail_seconds > max(_STALL_SECONDS, explained)


def _lines(rows: list[Row], measure: Measure) -> list[Series]:
    return [
        series(rows, _CONTEXT, variant(measure, route), dashed=route != "chat").model_copy(
            update={"label": route.capitalize()}
        )
        for route in _ROUTES
    ]


def _worst_ratio(chat: Series, completions: Series) -> str:
    plain = dict(completions.points)
    ratios = [
        (rate / plain[context], context) for context, rate in chat.points if plain.get(context)
    ]
    if not ratios:
        return ""
    ratio, context = min(ratios)
    return (
        f"At its worst, with {context:,.0f} tokens of context, chat generates at"
        f" {number(ratio)} times the rate of completions."
    )


def _stalls(rows: list[Row]) -> list[Finding]:
    found = []
    for route in _ROUTES:
        if stalled := [row for row in rows if row.values[f"{route}_stalled"]]:
            wait = show(stalled[-1].values[variant(TAIL, route).key], "s")
            text = (
                f"The server stalls after the last token: {route} responses end {wait} later"
                f" at {stalled[-1].label} tokens of context."
            )
            found.append(Finding(code="stall", text=text))
    return found
