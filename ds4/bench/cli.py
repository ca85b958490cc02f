"""The ds4-bench command."""

import argparse
import contextlib
import dataclasses
import logging
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ds4.bench import flags, versus
from ds4.bench.client.client import Client
from ds4.bench.client.endpoint import Endpoint
from ds4.bench.comparison import compare
from ds4.bench.engine.sweep import COLUMNS, Sweep
from ds4.bench.harness.plan import QUICK, Plan
from ds4.bench.harness.run import run_suites
from ds4.bench.launch import ds4_command, interrupt, launch
from ds4.bench.render import markdown, page, terminal
from ds4.bench.report import Report
from ds4.bench.suites import SUITES
from ds4.errors import Ds4Error
from ds4.file_limit import lenient_file_limit
from ds4.interrupts import INTERRUPTED, STOP_SIGNALS, exit_on_interrupt, on_signals
from ds4.settings import Settings


def main(arguments: Sequence[str] | None = None) -> int:
    options = flags.parse(sys.argv[1:] if arguments is None else arguments)
    try:
        modes = {"server": _server, "engine": _engine, "compare": _compare, "versus": _versus}
        with on_signals(STOP_SIGNALS, interrupt), lenient_file_limit():
            return modes[options.mode](options)
    except Ds4Error as error:
        print(f"ds4-bench: {error}", file=sys.stderr)
    except OSError as error:
        print(f"ds4-bench: {error.filename or 'error'}: {error.strerror or error}", file=sys.stderr)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 1


def _given(options: argparse.Namespace, target: type) -> dict[str, Any]:
    """The flags that were given and are fields of a dataclass."""
    values = {
        field.name: getattr(options, field.name, None) for field in dataclasses.fields(target)
    }
    return {name: value for name, value in values.items() if value is not None}


def _folder(options: argparse.Namespace) -> Path:
    folder = options.out or Path(time.strftime("ds4-bench-%Y%m%d-%H%M%S"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _server(options: argparse.Namespace) -> int:
    endpoint = None if options.url is None else Endpoint.parse(options.url, options.api_key)
    folder = _folder(options)
    suites = list(dict.fromkeys(options.only or SUITES))
    plan = QUICK if options.quick else Plan()
    plan = dataclasses.replace(plan, agent_tools_as_text=bool(options.tools_as_text))
    started = {}
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(terminal.progress(len(suites)))
        name = options.model if endpoint else None
        if endpoint is None:
            server_flags = [
                f"--{field.replace('_', '-')}" + ("" if value is True else f"={value}")
                for field, value in _given(options, Settings).items()
            ]
            server_flags += [f"--spec-type={options.spec_type}"] if options.spec_type else []
            started["started as"] = shlex.join(["ds4-server", *server_flags])
            progress(0, "starting ds4-server, which logs to server.log")
            server = launch(ds4_command(server_flags), folder / "server.log")
            endpoint = stack.enter_context(server).endpoint
        client = Client(endpoint, options.timeout or flags.TIMEOUT, name)
        stack.callback(client.close)
        report = run_suites(client, plan, suites, folder, progress)
    report = report.model_copy(update={"server": report.server | started})
    _save(report, folder)
    terminal.print_report(report)
    print(f"\nWrote {folder / 'report.html'} and report.json")
    if len(report.sections) < len(suites):
        return INTERRUPTED
    return 0 if report.usable else 1


def _save(report: Report, folder: Path) -> None:
    report.save(folder / "report.json")
    (folder / "report.html").write_text(page.report_page(report), encoding="utf-8")


def _versus(options: argparse.Namespace) -> int:
    model = versus.find(options.model)
    folder = _folder(options)
    plan = QUICK if options.quick else Plan()
    deadline = options.timeout or flags.TIMEOUT
    with terminal.progress(2 * len(versus.SUITES)) as progress:
        match = versus.measure(model, options.kernels, plan, deadline, folder, progress)
    comparison = match.comparison
    _save(comparison.a, folder / versus.PEER)
    _save(comparison.b, folder / versus.OURS)
    (folder / "compare.html").write_text(page.comparison_page(comparison), encoding="utf-8")
    table = markdown.versus_page(match)
    (folder / "versus.md").write_text(table, encoding="utf-8")
    print(table, end="")
    print(f"\nWrote {folder / 'versus.md'} to share, and compare.html", file=sys.stderr)
    return 0 if comparison.a.usable and comparison.b.usable else 1


def _engine(options: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ds4").setLevel(logging.INFO)
    with exit_on_interrupt():
        # Imported here, as it loads MLX.
        from ds4.bench.engine.run import run_sweep

        rows = run_sweep(Settings(**_given(options, Settings)), Sweep(**_given(options, Sweep)))
    with options.csv.open("w") if options.csv else contextlib.nullcontext(sys.stdout) as output:
        print(COLUMNS, file=output, flush=True)
        for row in rows:
            print(row.csv(), file=output, flush=True)
            if options.csv:
                print(row.csv(), file=sys.stderr)
    return 0


def _compare(options: argparse.Namespace) -> int:
    paths = (path / "report.json" if path.is_dir() else path for path in (options.a, options.b))
    comparison = compare(*map(Report.load, paths))
    options.out.mkdir(parents=True, exist_ok=True)
    target = options.out / "compare.html"
    target.write_text(page.comparison_page(comparison), encoding="utf-8")
    terminal.print_comparison(comparison)
    print(f"Wrote {target}")
    return 0
