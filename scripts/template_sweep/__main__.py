"""Prints the sweep's table in Markdown, and the reason for each failure. Exits 1 on a failure."""

import argparse
import sys
from pathlib import Path

from scripts.template_sweep.checks import CHECKS, Result, sweep
from tests.support.templates import VENDOR_TEMPLATES

_ORIGINS = {
    "written by the template": "written",
    "described by the template": "described",
    "known from the model's family": "family",
    "described by ds4": "ds4",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.template_sweep", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=VENDOR_TEMPLATES)
    folder = parser.parse_args().folder
    files = sorted(folder.glob("*.jinja"), key=lambda file: file.name.lower())
    if not files:
        parser.error(f"{folder} holds no .jinja file")
    results = {file.stem: sweep(file.read_text(encoding="utf-8")) for file in files}

    rows: dict[tuple[str, ...], list[str]] = {}
    for name, result in results.items():
        rows.setdefault(_cells(result), []).append(name)
    print("| Templates | Thinking | A call | Format | Loop | Fails |")
    print("| --- " * 6 + "|")
    for cells, names in rows.items():
        print(f"| {' | '.join([', '.join(names), *cells])} |")
    print()
    for check in CHECKS:
        failed = {
            name: each.failures[check] for name, each in results.items() if check in each.failures
        }
        print(f"{check}: {len(results) - len(failed)} of {len(results)} pass")
        for name, reason in failed.items():
            print(f"  {name}: {reason}")
    return any(result.failures for result in results.values())


def _cells(result: Result) -> tuple[str, ...]:
    cache = "kept" if result.keeps_loop else "rebuilt"
    return (
        _code(result.thinking),
        _code(result.calls),
        _ORIGINS.get(result.origin, ""),
        "" if "tool loop" in result.failures else cache,
        ", ".join(result.failures),
    )


def _code(text: str) -> str:
    escaped = text.replace("|", r"\|")
    return text and (f"`` {escaped} ``" if "`" in text else f"`{escaped}`")


if __name__ == "__main__":
    sys.exit(main())
