"""Rows from replies, and series, headlines and sentences from rows."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from ds4.bench.client.exchange import TimedReply
from ds4.bench.figures import median, show
from ds4.bench.report import Chart, Headline, Mark, Measure, Row, Series

NO_FIGURES = "No request gave a figure."
NO_CACHE_COUNTS = "The server does not report cached tokens, so what it computed is unknown."

# Below this share of a reply's tokens, drafts move its rate less than noise does.
_DRAFTED_SHARE = 0.05

# Each key is the attribute of TimedReply that holds the figure.
PROMPT = Measure(key="prompt_tokens", label="Prompt", unit="tokens")
CACHED = Measure(key="cached_tokens", label="Cached", unit="tokens")
COMPUTED = Measure(key="computed_tokens", label="Computed", unit="tokens", better="lower")
GENERATED = Measure(key="completion_tokens", label="Generated", unit="tokens")
FIRST_TOKEN = Measure(key="first_token_seconds", label="First token", unit="s", better="lower")
TOTAL = Measure(key="total_seconds", label="Whole reply", unit="s", better="lower")
TAIL = Measure(key="tail_seconds", label="Final wait", unit="s", better="lower")
PREFILL = Measure(key="prefill_rate", label="Prefill", unit="tok/s", better="higher")
DECODE = Measure(key="decode_rate", label="Decode", unit="tok/s", better="higher")
WALL_RATE = Measure(key="wall_rate", label="Generation", unit="tok/s", better="higher")


class Figure(NamedTuple):
    value: float | None
    mark: Mark | None = None


def inflation(replies: Sequence[TimedReply], *, drafts_count: bool = False) -> Mark | None:
    """What made the replies faster than the server's plain decoding, if anything did.

    With `drafts_count`, drafts are part of what is measured, and only a loop is marked.
    """
    looped = [reply for reply in replies if reply.drafted_loop]
    noise = _DRAFTED_SHARE * sum(reply.completion_tokens for reply in replies)
    if sum(reply.drafted_tokens or reply.completion_tokens for reply in looped) > noise:
        return "loop"
    drafted = sum(reply.drafted_tokens or 0 for reply in replies)
    return "drafts" if drafted > noise and not drafts_count else None


def middle(figures: Iterable[Figure]) -> Figure:
    """The median. It is marked unless most figures are sound, for then it lies among those."""
    known = [figure for figure in figures if figure.value is not None]
    marks = [figure.mark for figure in known if figure.mark]
    mark = statistics.mode(marks) if marks and 2 * len(marks) >= len(known) else None
    return Figure(median(figure.value for figure in known), mark)


def medians(
    replies: Sequence[TimedReply], *measures: Measure, drafts_count: bool = False
) -> dict[str, Figure]:
    def figure(reply: TimedReply, measure: Measure) -> Figure:
        decodes = measure in (TOTAL, DECODE, WALL_RATE)
        mark = inflation([reply], drafts_count=drafts_count) if decodes else None
        return Figure(getattr(reply, measure.key), mark)

    return {m.key: middle(figure(reply, m) for reply in replies) for m in measures}


def table_row(label: str, figures: Mapping[str, Figure]) -> Row:
    return Row(
        label=label,
        values={key: figure.value for key, figure in figures.items()},
        marks={key: figure.mark for key, figure in figures.items() if figure.mark},
    )


def variant(measure: Measure, name: str) -> Measure:
    """The same measure for another kind of request in the same row."""
    update = {"key": f"{name}_{measure.key}", "label": f"{measure.label}, {name}"}
    return measure.model_copy(update=update)


def variants(values: Mapping[str, Figure], name: str) -> dict[str, Figure]:
    return {f"{name}_{key}": value for key, value in values.items()}


def points(rows: Sequence[Row], x: Measure | None, y: Measure) -> list[tuple[float, float]]:
    """Marked figures are left out. With no x, a row's position stands for it."""
    pairs = [(row.values[x.key] if x else i, row.sound(y.key)) for i, row in enumerate(rows)]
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
    return f"{subject} is {places[0]}." if places else ""


def left_out(rows: Sequence[Row], *measures: Measure) -> str:
    """A sentence on the figures that a chart of these measures lacks, if it lacks any."""
    marked = sum(measure.key in row.marks for row in rows for measure in measures)
    if not marked:
        return ""
    return f"{marked} marked figure{' is' if marked == 1 else 's are'} in the table only."


def caption(*sentences: str) -> str:
    return " ".join(filter(None, sentences)) or NO_FIGURES


def headline(measure: Measure, row: Row, detail: str, label: str = "") -> list[Headline]:
    """The row's figure with its mark, if it has the figure. `label` replaces the measure's."""
    if (value := row.values[measure.key]) is None:
        return []
    named = measure.model_copy(update={"label": label or measure.label})
    return [Headline(measure=named, value=value, detail=detail, mark=row.marks.get(measure.key))]
