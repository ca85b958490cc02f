"""Pairs the figures of two reports."""

from dataclasses import dataclass
from typing import Literal

from ds4.bench.report import Chart, Mark, Measure, Report, Row, Section
from ds4.bench.suites.agent import WHOLE_SESSION
from ds4.bench.suites.tables import GENERATED, PROMPT

# Runs of one server differ by about this much.
_NOISE = 0.05


@dataclass(frozen=True)
class Pair:
    measure: Measure
    a: float | None
    b: float | None
    a_mark: Mark | None = None
    b_mark: Mark | None = None

    @classmethod
    def of(cls, measure: Measure, a: Row | None, b: Row | None) -> "Pair":
        values = [row.values.get(measure.key) if row else None for row in (a, b)]
        marks = [row.marks.get(measure.key) if row else None for row in (a, b)]
        return cls(measure, values[0], values[1], marks[0], marks[1])

    @property
    def marks(self) -> list[Mark]:
        return list(dict.fromkeys(mark for mark in (self.a_mark, self.b_mark) if mark))

    @property
    def ratio(self) -> float | None:
        """B over A. None if either is missing or marked."""
        return self.b / self.a if self.a and self.b is not None and not self.marks else None

    @property
    def verdict(self) -> Literal["better", "worse"] | None:
        """How B compares with A. None if they are within noise, or neither way is better."""
        if self.ratio is None or self.measure.better is None or abs(self.ratio - 1) <= _NOISE:
            return None
        return "better" if (self.ratio > 1) == (self.measure.better == "higher") else "worse"


@dataclass(frozen=True)
class PairedSection:
    suite: str
    title: str
    about: str
    row_title: str
    measures: list[Measure]
    rows: list[tuple[str, list[Pair]]]
    charts: list[tuple[Chart, Chart]]

    @property
    def marks(self) -> set[Mark]:
        return {mark for _, pairs in self.rows for pair in pairs for mark in pair.marks}


@dataclass(frozen=True)
class Comparison:
    a: Report
    b: Report
    sections: list[PairedSection]
    caveats: list[str]


def compare(a: Report, b: Report) -> Comparison:
    ours, others = ({each.suite: each for each in run.sections if each.rows} for run in (a, b))
    sections = [_pair(each, others[suite]) for suite, each in ours.items() if suite in others]
    caveats = []
    if lone := sorted(ours.keys() ^ others.keys()):
        caveats.append(f"Left out, because only one report has them: {', '.join(lone)}.")
    # A setting that only one run has belongs to a suite that the other's version lacked.
    settings = (a.settings.keys() & b.settings.keys()) - {"suites", "timeout"}
    if changed := sorted(key for key in settings if a.settings.get(key) != b.settings.get(key)):
        caveats.append(f"The runs differ in their settings: {', '.join(changed)}.")
    if any(a.machine.get(key) != b.machine.get(key) for key in ("processor", "cores", "memory")):
        caveats.append("The runs were made on different hardware.")
    caveats += [
        f"{tag} was written before figures were marked, and drafts may have sped up its rates."
        for tag, report in (("A", a), ("B", b))
        if _has_unmarked_drafts(report)
    ]
    if any(_sessions_differ(section) for section in sections):
        caveats.append(
            "The agent's two sessions differ in length, as the model's replies did, so their waits"
            " are for different work."
        )
    return Comparison(a, b, sections, caveats)


def _has_unmarked_drafts(report: Report) -> bool:
    rows = [row for section in report.sections for row in section.rows]
    marks = any("marks" in row.model_fields_set for row in rows)
    return bool(rows) and not marks and any(request.drafted_tokens for request in report.requests)


def _sessions_differ(section: PairedSection) -> bool:
    pairs = dict(section.rows).get(WHOLE_SESSION, [])
    ratios = [pair.ratio for pair in pairs if pair.measure in (PROMPT, GENERATED)]
    return any(abs(ratio - 1) > _NOISE for ratio in ratios if ratio is not None)


def _pair(a: Section, b: Section) -> PairedSection:
    ours, theirs = ({row.label: row for row in section.rows} for section in (a, b))
    measures = list({m.key: m for m in [*a.shown_measures, *b.shown_measures]}.values())
    rows = [
        (label, [Pair.of(m, ours.get(label), theirs.get(label)) for m in measures])
        for label in ours | theirs
    ]
    others = {chart.title: chart for chart in b.charts}
    charts = [(chart, others[chart.title]) for chart in a.charts if chart.title in others]
    return PairedSection(a.suite, a.title, a.about or b.about, a.row_title, measures, rows, charts)
