"""Progress and tables for the terminal. All text goes in as Text, which is never read as markup."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ds4.bench.comparison import Comparison, Pair
from ds4.bench.figures import footnotes, number, printable, show, sign
from ds4.bench.report import Mark, Measure, Report, Row

_LONGEST_TEXT = 2000
_UNITS_IN_HEADINGS = ("tok/s", "tokens")
_VERDICT_STYLES = {"better": "green", "worse": "red", None: ""}


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int, str], None]]:
    """A bar on a terminal, and a line for each step anywhere else."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda done, text: console.print(Text(f"[{min(done + 1, total)}/{total}] {text}"))
        return
    columns = SpinnerColumn(), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # Redrawn seldom, since the server being measured may want every core.
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, text: bar.update(task, completed=done, description=text)


def print_report(report: Report) -> None:
    console = Console()
    for section in report.sections:
        _print_title(console, section.title, section.about)
        measures = section.shown_measures
        table = _table(section.row_title, measures, units=True)
        for row in section.rows:
            table.add_row(_text(row.label), *(_cell(row, measure) for measure in measures))
        if measures:
            console.print(table)
        _print_footnotes(console, section.marks)
        for chart in section.charts:
            console.print(_text(chart.sentence, "dim"))
    console.print("", _text(report.model, "bold"), sep="\n")
    headlines = Table(box=None, show_header=False, pad_edge=False)
    for each in report.headlines:
        value = Text(show(each.value, each.measure.unit) + sign(each.mark), "bold", justify="right")
        headlines.add_row(_text(each.measure.label), value, _text(each.detail, "dim"))
    console.print(headlines)
    _print_footnotes(console, report.headline_marks)
    console.print(_text(f"{report.tally}."))
    _print_findings(console, report, "")


def print_comparison(comparison: Comparison) -> None:
    console = Console()
    runs = {"A": comparison.a, "B": comparison.b}
    for tag, report in runs.items():
        console.print(_text(f"{tag}: {report.model} at {report.server.get('url')}"))
    for section in comparison.sections:
        table = _table(section.row_title, section.measures, units=False)
        for label, pairs in section.rows:
            table.add_row(_text(label), *map(_ratio, pairs))
        _print_title(console, f"{section.title}, B divided by A", section.about)
        console.print(table)
        _print_footnotes(console, section.marks)
    console.print()
    for tag, report in runs.items():
        _print_findings(console, report, f"{tag}: ")
    for caveat in comparison.caveats:
        console.print(_text(caveat, "yellow"))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text, _LONGEST_TEXT), style)


def _print_title(console: Console, title: str, about: str) -> None:
    console.print("", _text(title, "bold"), sep="\n")
    if about:
        console.print(_text(about, "dim"))


def _print_footnotes(console: Console, marks: set[Mark]) -> None:
    for note in footnotes(marks):
        console.print(_text(note, "yellow"))


def _table(row_title: str, measures: Sequence[Measure], *, units: bool) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(_text(row_title), overflow="fold")
    for measure in measures:
        lines = [_text(part) for part in measure.label.split(", ")]
        if units and measure.unit in _UNITS_IN_HEADINGS:
            lines.append(Text(measure.unit, "dim"))
        heading = Text("\n").join(lines)
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _cell(row: Row, measure: Measure) -> Text:
    text, mark = show(row.values.get(measure.key), measure.unit), row.marks.get(measure.key)
    text = text.split()[0] if measure.unit in _UNITS_IN_HEADINGS else text
    return Text(text + sign(mark), "yellow" if mark else "")


def _ratio(pair: Pair) -> Text:
    if pair.ratio is None:
        return Text("–" + "".join(map(sign, pair.marks)))
    return Text(f"{number(pair.ratio)}×", _VERDICT_STYLES[pair.verdict])


def _print_findings(console: Console, report: Report, prefix: str) -> None:
    for finding in report.all_findings:
        lead = "Do not trust these figures. " if finding.taints else ""
        console.print(_text(prefix + lead + finding.text, "red" if finding.taints else "yellow"))
