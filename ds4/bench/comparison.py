"""Pairs the figures of two reports."""

from dataclasses import dataclass
from typing import Literal

from ds4.bench.report import Chart, Measure, Report, Section

# Runs of one server differ by about this much.
_NOISE = 0.05


@dataclass(frozen=True)
class Pair:
    measure: Measure
    a: float | None
    b: float | None

    @property
    def ratio(self) -> float | None:
        return self.b / self.a if self.a and self.b is not None else None

    @property
    def verdict(self) -> Literal["better", "worse"] | None:
        """How B compares with A. None if they are within noise, or neither way is better."""
        if self.ratio is None or self.measure.better is None or abs(self.ratio - 1) <= _NOISE:
            return None
        return "better" if (self.ratio > 1) == (self.measure.better == "higher") else "worse"


@dataclass(frozen=True)
class PairedSection:
    title: str
    row_title: str
    measures: list[Measure]
    rows: list[tuple[str, list[Pair]]]
    charts: list[tuple[Chart, Chart]]


@dataclass(frozen=True)
class Comparison:
    a: Report
    b: Report
    sections: list[PairedSection]
    caveats: list[str]


def compare(a: Report, b: Report) -> Comparison:
    others = {section.suite: section for section in b.sections}
    sections = [_pair(each, others[each.suite]) for each in a.sections if each.suite in others]
    caveats = []
    if lone := sorted({section.suite for section in a.sections} ^ set(others)):
        caveats.append(f"Left out, because only one report has them: {', '.join(lone)}.")
    settings = (a.settings.keys() | b.settings.keys()) - {"suites", "timeout"}
    if changed := sorted(key for key in settings if a.settings.get(key) != b.settings.get(key)):
        caveats.append(f"The runs differ in their settings: {', '.join(changed)}.")
    if any(a.machine.get(key) != b.machine.get(key) for key in ("processor", "cores", "memory")):
        caveats.append("The runs were made on different hardware.")
    return Comparison(a, b, sections, caveats)


def _pair(a: Section, b: Section) -> PairedSection:
    values = [{row.label: row.values for row in section.rows} for section in (a, b)]
    measures = list({m.key: m for m in [*a.shown_measures, *b.shown_measures]}.values())
    rows = [
        (label, [Pair(m, *(each.get(label, {}).get(m.key) for each in values)) for m in measures])
        for label in values[0] | values[1]
    ]
    others = {chart.title: chart for chart in b.charts}
    charts = [(chart, others[chart.title]) for chart in a.charts if chart.title in others]
    return PairedSection(a.title, a.row_title, measures, rows, charts)
