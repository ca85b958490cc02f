"""What several callers at once get, and whether the server shares itself or queues them."""

import statistics
from collections.abc import Callable, Sequence

from ds4.bench.client.exchange import TimedReply
from ds4.bench.figures import number, show
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Finding, Measure, Row, Section, Series
from ds4.bench.suites.tables import (
    Figure,
    caption,
    headline,
    inflation,
    left_out,
    log_chart,
    middle,
    points,
    series,
    table_row,
)

_CALLERS = Measure(key="callers", label="Callers", unit="count")
_TOTAL = Measure(key="total_rate", label="Total", unit="tok/s", better="higher")
_EACH = Measure(key="caller_rate", label="Per caller", unit="tok/s", better="higher")
_WALL = Measure(key="wall_seconds", label="Wall time", unit="s", better="lower")
_LATEST = Measure(key="latest_first_token", label="Last to start", unit="s", better="lower")
_TOGETHER = Measure(key="together", label="Served at once", unit="count", better="higher")


def wall_seconds(wave: Sequence[TimedReply]) -> float:
    return max(reply.ended_at for reply in wave) - min(reply.sent_at for reply in wave)


def total_rate(wave: Sequence[TimedReply]) -> float:
    return sum(reply.completion_tokens for reply in wave) / wall_seconds(wave)


def served_together(wave: Sequence[TimedReply]) -> int | None:
    """The most replies that were streaming at one moment."""
    if any(reply.decode_rate is None for reply in wave):
        return None
    spans = []
    for reply in wave:
        # The ends are trimmed, since in a queue one reply ends just as the next one starts.
        margin = (reply.last_at - reply.first_at) / 5
        spans.append((reply.first_at + margin, reply.last_at - margin))
    return max(sum(start <= moment <= end for start, end in spans) for moment, _ in spans)


def run(bench: Bench) -> Section:
    rows = [_measure(bench, callers) for callers in bench.plan.callers]
    gain = caption(_gain(points(rows, _CALLERS, _TOTAL)), left_out(rows, _TOTAL, _EACH))
    busiest = next((row for row in reversed(rows) if row.values[_TOTAL.key]), rows[0])
    verdict, queues = _verdict(rows)

    def lines(solid: Measure, dashed: Measure) -> list[Series]:
        return [series(rows, _CALLERS, solid), series(rows, _CALLERS, dashed, dashed=True)]

    return Section(
        suite="concurrency",
        title="Concurrency",
        method="Callers send unique short prompts at the same moment. Rates run from sending to"
        " the end, so they include prefill and any wait in a queue.",
        row_title="Callers",
        measures=[_TOTAL, _EACH, _WALL, _LATEST, _TOGETHER],
        rows=rows,
        charts=[
            log_chart("Total and per-caller rate", gain, "callers", *lines(_TOTAL, _EACH)),
            log_chart(
                "Wall time",
                caption(verdict, left_out(rows, _WALL)),
                "callers",
                *lines(_WALL, _LATEST),
            ),
        ],
        headlines=headline(_TOTAL, busiest, f"{busiest.label} at once"),
        findings=[Finding(code="queues", text=verdict)] if queues else [],
    )


def _measure(bench: Bench, callers: int) -> Row:
    bench.announce(f"concurrency: {callers} at once")
    plan, waves = bench.plan, []
    for _ in range(plan.repeats):
        prompts = [bench.chat(plan.short_prompt, plan.reply_tokens) for _ in range(callers)]
        # A wave that lost a caller put a lighter load on the server than its row would claim.
        if len(wave := bench.fresh(*prompts)) == callers:
            waves.append(wave)

    def timed(measure: Callable[[Sequence[TimedReply]], float]) -> Figure:
        return middle(Figure(measure(wave), inflation(wave)) for wave in waves)

    values = {
        _CALLERS.key: Figure(callers),
        _TOTAL.key: timed(total_rate),
        _EACH.key: timed(_caller_rate),
        _WALL.key: timed(wall_seconds),
        _LATEST.key: middle(Figure(max(r.first_token_seconds for r in wave)) for wave in waves),
        _TOGETHER.key: middle(Figure(served_together(wave)) for wave in waves),
    }
    return table_row(str(callers), values)


def _caller_rate(wave: Sequence[TimedReply]) -> float:
    return statistics.median(reply.completion_tokens / reply.total_seconds for reply in wave)


def _gain(totals: list[tuple[float, float]]) -> str:
    if not totals:
        return ""
    (fewest, base), (most, total) = totals[0], totals[-1]
    sentence = f"With {most:.0f} at once the server makes {show(total, 'tok/s')} in all"
    if most == fewest or not base:
        return sentence + "."
    return f"{sentence}, {number(total / base)} times as much as with {fewest:.0f}."


def _verdict(rows: list[Row]) -> tuple[str, bool]:
    """A sentence on sharing, and whether the server queues."""
    callers, together = (points(rows, _CALLERS, _TOGETHER) or [(0, 0)])[-1]
    if callers < 2:
        return "Too few replies could be timed to tell whether the server shares or queues.", False
    seconds = dict(points(rows, _CALLERS, _WALL)).get(callers)
    wall = f" The last one finished after {show(seconds, 's')}." if seconds else ""
    if together < 2:
        return f"The server queues: it answered {callers:.0f} callers one at a time.{wall}", True
    served = f"it streamed to {together:.0f} of {callers:.0f} callers at once"
    return f"The server shares: {served}.{wall}", False
