"""The ds4 doctor command: what ds4 makes of this machine and a model."""

import argparse
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from ds4.cli.configuration import Configuration
from ds4.cli.console import Commands, aligned, new_command
from ds4.cli.log import show_log
from ds4.cli.options import add_settings
from ds4.interrupts import always_closing
from ds4.settings import Settings

FORMAT = 1
"""The JSON report's version. Adding a field does not change it."""

_MB = 1 << 20

Report = dict[str, Any]


def add_command(commands: Commands) -> None:
    summary = "load a model, and show the machine, memory, stop ids and kernel verdicts"
    parser = new_command(commands, "doctor", summary, _run)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--recheck", action="store_true", help="forget the Metal kernels' verdicts and test again"
    )
    add_settings(parser)


def _run(arguments: argparse.Namespace) -> None:
    show_log(logging.WARNING)
    report = _examine(Configuration(arguments).settings(), arguments.recheck)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))


def _examine(settings: Settings, recheck: bool) -> Report:
    # Imported late, so that --help answers at once.
    import psutil

    from ds4.bench.machine import describe
    from ds4.kernels.metal.store import VerdictStore
    from ds4.service.startup import start

    machine = describe()
    if recheck:
        VerdictStore.for_this_machine().forget()
    service = start(settings)
    with always_closing(service.close):
        info, status = service.info, service.status()
    return {
        "format": FORMAT,
        "machine": machine,
        "model": {
            "name": info.name,
            "architecture": info.architecture,
            "quantization": info.quantization,
            "context": info.context,
            "thinking": info.thinking,
            "tool_format": info.tool_format,
        },
        "memory_bytes": {
            "total": psutil.virtual_memory().total,
            "budget": status.budget_bytes,
            "weights": status.weight_bytes,
            "gpu": status.gpu_bytes,
        },
        "stop_ids": [asdict(token) for token in info.stop_tokens],
        "stop_warnings": list(info.stop_warnings),
        "kernels": info.kernels,
        "verdicts": [asdict(verdict) for verdict in info.verdicts],
    }


def _lines(report: Report) -> Iterator[str]:
    for title in ("machine", "model"):
        facts = report[title].items()
        yield from _table(title.title(), [(name, str(fact)) for name, fact in facts if fact])
    sizes = report["memory_bytes"].items()
    yield from _table("Memory", [(name, f"{size / _MB:,.1f} MB") for name, size in sizes if size])
    yield from _table(
        "Stop ids",
        [(str(s["id"]), repr(s["text"]), ", ".join(s["sources"])) for s in report["stop_ids"]],
    )
    yield from (f"  warning: {warning}" for warning in report["stop_warnings"])
    verdicts = report["verdicts"]
    yield from _table(
        f"Kernels: {report['kernels']}",
        [(v["kernel"], v["shape"], v["outcome"], _speed(v["ratio"])) for v in verdicts],
    )
    for verdict in verdicts:
        if verdict["detail"]:
            yield f"\n{verdict['kernel']} ({verdict['shape']}): {verdict['detail']}"


def _speed(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x stock speed"


def _table(title: str, rows: Sequence[Sequence[str]]) -> list[str]:
    return [title, *(f"  {line}" for line in aligned(rows))]
