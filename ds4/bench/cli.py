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

from ds4.bench import flags
from ds4.bench.client.client import Client
from ds4.bench.client.endpoint import Endpoint
from ds4.bench.comparison import compare
from ds4.bench.engine.sweep import COLUMNS, Sweep
from ds4.bench.harness.plan import QUICK, Plan
from ds4.bench.harness.run import run_suites
from ds4.bench.launch import ds4_command, interrupt, launch
from ds4.bench.render import page, terminal
from ds4.bench.report import Report
from ds4.bench.suites import SUITES
from ds4.errors import Ds4Error
from ds4.file_limit import lenient_file_limit
from ds4.interrupts import INTERRUPTED, STOP_SIGNALS, exit_on_interrupt, on_signals
from ds4.settings import Settings


def main(arguments: Sequence[str] | None = None) -> int:
    options = flags.parse(sys.argv[1:] if arguments is None else arguments)
    try:
        run = {"server": _server, "engine": _engine, "compare": _compare}[options.mode]
        with on_signals(STOP_SIGNALS, interrupt), lenient_file_limit():
            return run(options)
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


def _server(options: argparse.Namespace) -> int:
    endpoint = None if options.url is None else Endpoint.parse(options.url, options.api_key)
    folder = options.out or Path(time.strftime("ds4-bench-%Y%m%d-%H%M%S"))
    folder.mkdir(parents=True, exist_ok=True)
    suites = list(dict.fromkeys(options.only or SUITES))
    started = {}
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(terminal.progress(len(suites)))
        name = options.model if endpoint else None
        if endpoint is None:
            server_flags = [
                f"--{field.replace('_', '-')}" + ("" if value is True else f"={value}")
                for field, value in _given(options, Settings).items()
            ]
            started["started as"] = shlex.join(["ds4-server", *server_flags])
            progress(0, "starting ds4-server, which logs to server.log")
            server = launch(ds4_command(server_flags), folder / "server.log")
            endpoint = stack.enter_context(server).endpoint
        client = Client(endpoint, options.timeout or flags.TIMEOUT, name)
        stack.callback(client.close)
        report = run_suites(client, QUICK if options.quick else Plan(), suites, folder, progress)
    report = report.model_copy(update={"server": report.server | started})
    report.save(folder / "report.json")
    (folder / "report.html").write_text(page.report_page(report), encoding="utf-8")
    terminal.print_report(report)
    print(f"\nWrote {folder / 'report.html'} and report.json")
    if len(report.sections) < len(suites):
        return INTERRUPTED
    return 1 if report.tainted or not report.count("fresh") else 0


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
