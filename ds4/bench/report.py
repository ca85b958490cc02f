"""report.json. Sections describe their own tables and charts, so any suite can be drawn."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from ds4.bench.errors import BenchError

VERSION = 1

Unit = Literal["tok/s", "s", "tokens", "bytes", "%", "count"]
Standing = Literal["fresh", "warmed", "check", "stale", "failed", "unparsed"]

Mark = Literal["drafts", "loop", "history", "whole-call"]

MARKS: dict[Mark, tuple[str, str]] = {
    "drafts": ("†", "Sped up by drafts, so it depends on the text that the model wrote."),
    "loop": ("‡", "Sped up by a loop: the model repeated itself, and the server drafted that."),
    "history": ("¶", "Sped up by drafts from the server's replies to earlier requests."),
    "whole-call": ("§", "Includes writing a tool call, which the server sent in one piece."),
}
"""Why a figure cannot be taken at face value: the sign beside it, and the sign's note."""

_TALLIED: dict[Standing, str] = {
    "fresh": "fresh",
    "warmed": "warmed",
    "check": "for checks",
    "stale": "not fresh",
    "failed": "failed",
    "unparsed": "not parsed",
}


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Measure(_Stored):
    key: str
    label: str
    unit: Unit
    better: Literal["higher", "lower"] | None = None


class Row(_Stored):
    label: str
    values: dict[str, float | None]
    """By measure key. None where no request gave a figure."""
    marks: dict[str, Mark] = {}
    """By measure key. A marked figure is in no chart, sentence or ratio."""

    def sound(self, key: str) -> float | None:
        """The figure, if it has no mark."""
        return None if key in self.marks else self.values.get(key)


class Series(_Stored):
    label: str
    unit: Unit
    points: list[tuple[float, float]]
    axis: Literal["left", "right"] = "left"
    dashed: bool = False


class Chart(_Stored):
    title: str
    sentence: str
    x_label: str = ""
    x_scale: Literal["linear", "log"] = "linear"
    categories: list[str] = []
    """If given, the chart has bars, and x is an index into these."""
    series: list[Series]


class Headline(_Stored):
    measure: Measure
    value: float
    detail: str
    mark: Mark | None = None


class Finding(_Stored):
    code: str
    text: str
    taints: bool = False
    """Whether it puts every figure of the run in doubt."""


class Section(_Stored):
    suite: str
    title: str
    about: str = ""
    """What the suite is for, where its title does not say."""
    method: str
    row_title: str
    measures: list[Measure]
    rows: list[Row]
    charts: list[Chart]
    headlines: list[Headline] = []
    findings: list[Finding] = []

    @property
    def shown_measures(self) -> list[Measure]:
        """Those that have a figure in some row."""
        known = {key for row in self.rows for key, value in row.values.items() if value is not None}
        return [measure for measure in self.measures if measure.key in known]

    @property
    def marks(self) -> set[Mark]:
        return {mark for row in self.rows for mark in row.marks.values()}


class Request(_Stored):
    suite: str
    standing: Standing
    problem: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    drafted_tokens: int | None = None
    first_token_seconds: float | None = None
    last_token_seconds: float | None = None
    total_seconds: float | None = None


class Report(_Stored):
    version: int = VERSION
    created: str
    model: str
    server: dict[str, str]
    machine: dict[str, str]
    """Where the benchmark ran, which is the server's machine only for a local URL."""
    settings: dict[str, JsonValue]
    findings: list[Finding]
    sections: list[Section]
    requests: list[Request]

    @property
    def all_findings(self) -> list[Finding]:
        return self.findings + [found for section in self.sections for found in section.findings]

    @property
    def headlines(self) -> list[Headline]:
        return [headline for section in self.sections for headline in section.headlines]

    @property
    def headline_marks(self) -> set[Mark]:
        return {headline.mark for headline in self.headlines if headline.mark}

    @property
    def tainted(self) -> bool:
        return any(finding.taints for finding in self.findings)

    @property
    def usable(self) -> bool:
        return not self.tainted and self.count("fresh") > 0

    def count(self, standing: Standing) -> int:
        return sum(request.standing == standing for request in self.requests)

    @property
    def tally(self) -> str:
        counts = [
            f"{self.count(each)} {name}" for each, name in _TALLIED.items() if self.count(each)
        ]
        return f"{len(self.requests)} requests: {', '.join(counts)}"

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_bytes())
        except ValueError as error:
            raise BenchError(f"{path} is not JSON: {error}") from error
        version = stored.get("version") if isinstance(stored, dict) else None
        if not isinstance(version, int):
            raise BenchError(f"{path} is not a ds4-bench report")
        if version > VERSION:
            raise BenchError(f"{path} is a version {version} report: upgrade ds4 to read it")
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            raise BenchError(
                f"{path} is not a ds4-bench report: {where}: {fault['msg']}"
            ) from error
