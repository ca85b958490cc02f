"""A chart's geometry, ready for the page's template.

Heights are in pixels and widths in percent, so that text keeps its size on a narrow screen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ds4.bench.figures import scaled, show
from ds4.bench.report import Chart, Series

HEIGHT = 250
TOP, BOTTOM = 28, HEIGHT - 44
_INSET_PERCENT = 5
_INTERVALS = 4
_MOST_MARKED_POINTS = 12
# On a phone, this is about the width of a label.
_TICK_SPACING_PERCENT = 17


@dataclass(frozen=True)
class Axis:
    side: str
    unit: str
    color: int | None
    """In a chart with two axes, the color of the series that this one measures."""
    top: float
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    value: str


@dataclass(frozen=True)
class Trace:
    label: str
    color: int
    dashed: bool
    marked: bool
    points: list[Point]


@dataclass(frozen=True)
class Plot:
    chart: Chart
    axes: list[Axis]
    x_ticks: list[tuple[float, str]]
    traces: list[Trace]


@dataclass(frozen=True)
class Bar:
    color: int
    percent: float
    value: str


def bars(chart: Chart, beside: Sequence[Chart] = ()) -> dict[str, list[Bar]]:
    """Each category's bars. Those of one unit share a scale, also with the charts `beside` it."""
    everything = [line for each in (chart, *beside) for line in each.series]
    groups: dict[str, list[Bar]] = {}
    for position, category in enumerate(chart.categories):
        for color, line in enumerate(chart.series):
            if (value := dict(line.points).get(position)) is not None:
                top = max(
                    y for each in everything if each.unit == line.unit for _, y in each.points
                )
                bar = Bar(color, round(100 * value / (top or 1), 1), show(value, line.unit))
                groups.setdefault(category, []).append(bar)
    return groups


def plot(chart: Chart, beside: Sequence[Chart] = ()) -> Plot:
    """A line chart. Its y axes also fit the charts `beside` it, so that heights can be compared."""
    everything = [line for each in (chart, *beside) for line in each.series if line.points]
    drawn = [line for line in chart.series if line.points]
    sides = sorted({line.axis for line in drawn})
    axes = {
        side: _axis(
            [line for line in everything if line.axis == side],
            next(i for i, line in enumerate(chart.series) if line.axis == side)
            if sides[1:]
            else None,
        )
        for side in sides
    }
    places, ticks = _x_axis(sorted({x for line in drawn for x, _ in line.points}), chart)

    traces = []
    for line in drawn:
        color = chart.series.index(line)
        top = axes[line.axis].top
        points = [Point(places[x], _height(y / top), show(y, line.unit)) for x, y in line.points]
        label = line.label + (f" ({line.axis} axis)" if sides[1:] else "")
        traces.append(Trace(label, color, line.dashed, len(points) <= _MOST_MARKED_POINTS, points))
    return Plot(chart, list(axes.values()), ticks, traces)


def _height(share: float) -> float:
    return round(BOTTOM - share * (BOTTOM - TOP), 1)


def _round_step(least: float) -> float:
    if least <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(least))
    return next(step * power for step in (1, 1.5, 2, 2.5, 3, 4, 5, 6, 10) if step * power >= least)


def _axis(lines: list[Series], color: int | None) -> Axis:
    """Always from zero, and always in as many intervals, so that two axes share the grid."""
    highest = max(y for line in lines for _, y in line.points)
    divisor, unit = scaled(highest, lines[0].unit)
    step = _round_step(1.04 * highest / divisor / _INTERVALS)
    ticks = [(_height(i / _INTERVALS), f"{step * i:,g}") for i in range(_INTERVALS + 1)]
    return Axis(lines[0].axis, unit, color, step * _INTERVALS * divisor, ticks)


def _x_axis(
    values: list[float], chart: Chart
) -> tuple[dict[float, float], list[tuple[float, str]]]:
    if not values:
        return {}, []
    logarithmic = chart.x_scale == "log" and values[0] > 0
    low, high = (math.log(values[0]), math.log(values[-1])) if logarithmic else (0, values[-1])

    def place(value: float) -> float:
        position = math.log(value) if logarithmic else value
        share = (position - low) / (high - low) if high > low else 0.5
        return round(_INSET_PERCENT + share * (100 - 2 * _INSET_PERCENT), 2)

    step = _round_step(high / 5)
    marks = values if logarithmic else [step * i for i in range(int(high / step) + 1)]
    ticks: list[tuple[float, str]] = []
    for mark in marks:
        if not ticks or place(mark) - ticks[-1][0] >= _TICK_SPACING_PERCENT:
            ticks.append((place(mark), f"{mark:,.0f}" if logarithmic else f"{mark:,g}"))
    return {value: place(value) for value in values}, ticks
