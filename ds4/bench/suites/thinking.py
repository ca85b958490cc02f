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
    NO_FIGURES,
    TOTAL,
    medians,
    series,
)

_QUESTION = "A train leaves at 9:40 and arrives at 13:05. How many minutes does the trip take?"
_MEASURES = (TOTAL, GENERATED, DECODE, FIRST_TOKEN)


def run(bench: Bench) -> Section:
    on: list[TimedReply] = []
    off: list[TimedReply] = []
    limit = bench.plan.thinking_tokens
    for _ in range(bench.plan.repeats):
        for think, replies in ((True, on), (False, off)):
            bench.announce(f"thinking: {'on' if think else 'off'}")
            prompt = bench.chat(0, limit, think=think, question=_QUESTION)
            replies += bench.fresh(replace(prompt, ignore_eos=False))
    rows = [
        Row(label="on", values=medians(on, *_MEASURES)),
        Row(label="off", values=medians(off, *_MEASURES)),
    ]
    findings = _idle_switch(on, off)
    sentence = _cost(*rows) if on and off else NO_FIGURES
    if any(reply.finish_reason == "length" for reply in on + off):
        sentence += f" Not every reply had ended at the limit of {limit:,} tokens."
    return Section(
        suite="thinking",
        title="Thinking",
        method="The same question after a unique number, answered to its natural end.",
        row_title="Thinking",
        measures=list(_MEASURES),
        rows=rows,
        charts=[
            Chart(
                title="Time and tokens",
                sentence=sentence,
                categories=["thinking on", "thinking off"],
                series=[series(rows, None, TOTAL), series(rows, None, GENERATED, "right")],
            )
        ],
        findings=findings,
    )


def _cost(on: Row, off: Row) -> str:
    def spent(row: Row) -> str:
        return f"{show(row.values[TOTAL.key], 's')} for {show(row.values[GENERATED.key], 'tokens')}"

    return f"The reply takes {spent(on)} with thinking on, and {spent(off)} with it off."


def _idle_switch(on: list[TimedReply], off: list[TimedReply]) -> list[Finding]:
    thought_on, thought_off = (any(reply.thought for reply in each) for each in (on, off))
    if not on or not off or thought_on != thought_off:
        return []
    cause = "reasoned both times" if thought_on else "showed no reasoning either time"
    text = f"The thinking switch changed nothing: the model {cause}."
    return [Finding(code="idle-switch", text=text)]
