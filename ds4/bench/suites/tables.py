"""Rows from replies, and series, headlines and sentences from rows."""

from collections.abc import Mapping, Sequence
from typing import Literal

from ds4.bench.exchange import Reply
from ds4.bench.figures import median, show
from ds4.bench.report import Headline, Measure, Row, Series

NO_FIGURES = "No request gave a figure."

# Each key is the attribute of Reply that holds the figure.
PROMPT = Measure(key="prompt_tokens", label="Prompt", unit="tokens")
CACHED = Measure(key="cached_tokens", label="Cached", unit="tokens")
GENERATED = Measure(key="completion_tokens", label="Generated", unit="tokens")
FIRST_TOKEN = Measure(key="first_token_seconds", label="First token", unit="s", better="lower")
TOTAL = Measure(key="total_seconds", label="Whole reply", unit="s", better="lower")
TAIL = Measure(key="tail_seconds", label="Final wait", unit="s", better="lower")
PREFILL = Measure(key="prefill_rate", label="Prefill", unit="tok/s", better="higher")
DECODE = Measure(key="decode_rate", label="Decode", unit="tok/s", better="higher")
WALL_RATE = Measure(key="wall_rate", label="Generation", unit="tok/s", better="higher")


def medians(replies: Sequence[Reply], *measures: Measure) -> dict[str, float | None]:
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


def trend(subject: str, line: Series) -> str:
    """A sentence on how a series changes from the shortest prompt to the longest."""
    if not line.points:
        return f"{subject} was not measured."
    start, end = (f"{show(y, line.unit)} at {x:,.0f} tokens" for x, y in _ends(line))
    if len(line.points) == 1:
        return f"{subject} is {start}."
    return f"{subject} goes from {start} to {end}."


def _ends(line: Series) -> tuple[tuple[float, float], tuple[float, float]]:
    return line.points[0], line.points[-1]


def headline(measure: Measure, value: float | None, detail: str) -> list[Headline]:
    return [] if value is None else [Headline(measure=measure, value=value, detail=detail)]
