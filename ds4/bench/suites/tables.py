"""Rows from replies, and series, headlines and sentences from rows."""

from collections.abc import Mapping, Sequence
from typing import Literal

from ds4.bench.client.exchange import TimedReply
from ds4.bench.figures import median, show
from ds4.bench.report import Chart, Headline, Measure, Row, Series

NO_FIGURES = "No request gave a figure."

# Each key is the attribute of TimedReply that holds the figure.
PROMPT = Measure(key="prompt_tokens", label="Prompt", unit="tokens")
CACHED = Measure(key="cached_tokens", label="Cached", unit="tokens")
GENERATED = Measure(key="completion_tokens", label="Generated", unit="tokens")
FIRST_TOKEN = Measure(key="first_token_seconds", label="First token", unit="s", better="lower")
TOTAL = Measure(key="total_seconds", label="Whole reply", unit="s", better="lower")
TAIL = Measure(key="tail_seconds", label="Final wait", unit="s", better="lower")
PREFILL = Measure(key="prefill_rate", label="Prefill", unit="tok/s", better="higher")
DECODE = Measure(key="decode_rate", label="Decode", unit="tok/s", better="higher")
WALL_RATE = Measure(key="wall_rate", label="Generation", unit="tok/s", better="higher")


def medians(replies: Sequence[TimedReply], *measures: Measure) -> dict[str, float | None]:
    return {m.key: median(getattr(reply, m.key) for reply in replies) for m in measures}


def variant(measure: Measure, name: str) -> Measure:
    """The same measure for another kind of request in the same row."""
    update = {"key": f"{name}_{measure.key}", "label": f"{measure.label}, {name}"}
    return measure.model_copy(update=update)


def variants(values: Mapping[str, float | None], name: str) -> dict[str, float | None]:
    return {f"{name}_{key}": value for key, value in values.items()}


def points(rows: Sequence[Row], x: Measure | None, y: Measure) -> list[tuple[float, float]]:
    """With no x, a row's position stands for it."""
    pairs = [(row.values[x.key] if x else i, row.values[y.key]) for i, row in enumerate(rows)]
    return [(a, b) for a, b in pairs if a is not None and b is not None]


def series(
    rows: Sequence[Row],
    x: Measure | None,
    y: Measure,
    axis: Literal["left", "right"] = "left",
    dashed: bool = False,
) -> Series:
    return Series(label=y.label, unit=y.unit, points=points(rows, x, y), axis=axis, dashed=dashed)


def log_chart(title: str, sentence: str, x_label: str, *lines: Series) -> Chart:
    return Chart(title=title, sentence=sentence, x_label=x_label, x_scale="log", series=[*lines])


def bar_chart(title: str, sentence: str, rows: Sequence[Row], *measures: Measure) -> Chart:
    """A group of bars for each row, with one bar for each measure."""
    bars = [series(rows, None, measure) for measure in measures]
    return Chart(title=title, sentence=sentence, categories=[r.label for r in rows], series=bars)


def trend(subject: str, line: Series) -> str:
    """A sentence on how a series changes from the shortest prompt to the longest."""
    places = [f"{show(y, line.unit)} at {x:,.0f} tokens" for x, y in line.points]
    if len(places) > 1:
        return f"{subject} goes from {places[0]} to {places[-1]}."
    return f"{subject} is {places[0]}." if places else f"{subject} was not measured."


def headline(measure: Measure, value: float | None, detail: str) -> list[Headline]:
    return [] if value is None else [Headline(measure=measure, value=value, detail=detail)]
