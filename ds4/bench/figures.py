"""Medians, and how figures and a server's text are written out."""

import statistics
from collections.abc import Collection, Iterable

from ds4.bench.report import MARKS, Mark, Unit


def median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def number(value: float) -> str:
    """Three significant digits, but never an exponent."""
    size = abs(value)
    return f"{value:,.{0 if size >= 99.95 or not size else 1 if size >= 9.995 else 2}f}"


def scaled(value: float, unit: Unit) -> tuple[float, str]:
    """The divisor that suits a value, and the unit that results."""
    match unit:
        case "s" if value < 0.9995:
            return 0.001, "ms"
        case "bytes":
            return (2**30, "GiB") if value >= 2**30 else (2**20, "MiB")
        case "count":
            return 1, ""
    return 1, unit


def split(value: float, unit: Unit) -> tuple[str, str]:
    divisor, name = scaled(value, unit)
    whole = unit in ("tokens", "count", "%")
    return f"{value:,.0f}" if whole else number(value / divisor), name


def show(value: float | None, unit: Unit) -> str:
    if value is None:
        return "–"
    digits, name = split(value, unit)
    return digits + name if name in ("", "%") else f"{digits} {name}"


def sign(mark: Mark | None) -> str:
    return MARKS[mark][0] if mark else ""


def footnotes(marks: Collection[Mark]) -> list[str]:
    return [" ".join(MARKS[mark]) for mark in MARKS if mark in marks]


def printable(text: str, limit: int = 300) -> str:
    """One line, with control characters spelled out so that they cannot drive a terminal."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return line + "…" * (len(text) > limit)
