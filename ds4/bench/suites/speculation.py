"""Decode on tasks that suit drafting badly and well, the first request apart from its repeat."""

from ds4.bench.client.exchange import Prompt, TimedReply, user
from ds4.bench.figures import number, show
from ds4.bench.harness.bench import Bench
from ds4.bench.report import Measure, Row, Section
from ds4.bench.suites import tasks
from ds4.bench.suites.tables import (
    DECODE,
    GENERATED,
    Figure,
    bar_chart,
    caption,
    inflation,
    left_out,
    medians,
    middle,
    table_row,
    variant,
    variants,
)

_TASKS = {"prose": tasks.story, "code edit": tasks.code_edit, "summary": tasks.summary}
_DRAFTED = Measure(key="drafted_percent", label="From drafts", unit="%")
_WARMED = [variant(measure, "warmed") for measure in (DECODE, _DRAFTED)]


def run(bench: Bench) -> Section:
    rows = [_measure(bench, task) for task in _TASKS]
    rates, shares = (DECODE, _WARMED[0]), (_DRAFTED, _WARMED[1])
    speeds = caption(_against_prose(rows), left_out(rows, *rates))
    drafts = caption(_most_drafted(rows), left_out(rows, *shares))
    return Section(
        suite="speculation",
        title="Speculation",
        method="Each task is a unique request, answered to its natural end or its limit, and then"
        " sent again. A repeat may be drafted from the first answer, so it is warmed.",
        row_title="Task",
        measures=[GENERATED, DECODE, _DRAFTED, *_WARMED],
        rows=rows,
        charts=[
            bar_chart("Decode by task", speeds, rows, *rates),
            bar_chart("Tokens that came from drafts", drafts, rows, *shares),
        ],
    )


def _measure(bench: Bench, task: str) -> Row:
    bench.announce(f"speculation: {task}")
    firsts: list[TimedReply] = []
    repeats: list[TimedReply] = []
    for _ in range(bench.plan.repeats):
        prompt = Prompt(
            user(_TASKS[task](bench.seed())), 2 * bench.plan.reply_tokens, ignore_eos=False
        )
        firsts += bench.fresh(prompt)
        if again := bench.send(prompt, "warmed"):
            repeats.append(again)
    warmed = variants(_figures(repeats), "warmed")
    return table_row(task, medians(firsts, GENERATED) | _figures(firsts) | warmed)


def _figures(replies: list[TimedReply]) -> dict[str, Figure]:
    """A loop inflates the share of drafts as it does the rate."""
    figures = medians(replies, DECODE, drafts_count=True)
    shares = (Figure(r.drafted_percent, inflation([r], drafts_count=True)) for r in replies)
    return figures | {_DRAFTED.key: middle(shares)}


def _against_prose(rows: list[Row]) -> str:
    prose = rows[0].sound(DECODE.key)
    if not prose:
        return ""
    others = [
        f", the {row.label} at {number(rate / prose)} times that"
        for row in rows[1:]
        if (rate := row.sound(DECODE.key))
    ]
    return f"On a first request, prose decodes at {show(prose, 'tok/s')}{''.join(others)}."


def _most_drafted(rows: list[Row]) -> str:
    shares = [(share, row.label) for row in rows if (share := row.sound(_DRAFTED.key)) is not None]
    marked = any(_DRAFTED.key in row.marks for row in rows)
    if not shares:
        return "" if marked else "The server reported no drafts for any first request."
    share, task = max(shares)
    if not share:
        return "" if marked else "No draft was accepted in a first request."
    if marked:
        return f"Drafts give {show(share, '%')} of a first request's tokens for the {task}."
    return f"Drafts do most for the {task}: {show(share, '%')} of a first request's tokens."
