"""Reports as HTML pages that need no other file and run no script."""

import jinja2

from ds4.bench import figures
from ds4.bench.comparison import Comparison
from ds4.bench.render import plot
from ds4.bench.report import Report


def report_page(report: Report) -> str:
    return _render("report.html", report=report)


def comparison_page(comparison: Comparison) -> str:
    return _render("comparison.html", comparison=comparison)


def _render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ds4.bench.render", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        frame=plot,
        plot=plot.plot,
        bars=plot.bars,
        show=figures.show,
        split=figures.split,
        number=figures.number,
        sign=figures.sign,
        footnotes=figures.footnotes,
    )
    return environment.get_template(template).render(values)
