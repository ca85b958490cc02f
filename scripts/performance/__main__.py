"""Run from the checkout's root: python -m scripts.performance [PART ...]"""

import argparse
import contextlib
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil

from ds4.bench import machine
from ds4.bench.launch import interrupt
from ds4.cli.values import whole_number
from ds4.errors import Ds4Error
from ds4.mac_settings import has_metal
from ds4.model.source.find import find_model
from ds4.paths import cache_folder
from scripts.performance import agent, speculation, throughput, turns
from scripts.performance.results import HEADER
from scripts.performance.setup import FULL, FULL_ON_CPU, SMOKE, Setup

PARTS = {
    "llama": throughput.llama,
    "streams": throughput.streams,
    "schema": throughput.schema,
    "edit": speculation.edit,
    "numbered-edit": speculation.numbered_edit,
    "prose": speculation.prose,
    "cliff": turns.cliff,
    "next-turn": turns.next_turn,
    "mlx-lm": throughput.mlx_lm,
    "memory": throughput.memory,
}
# These compare more than two servers, so each returns a whole table.
TABLES = {"agent": agent.agent}
NAMES = [*PARTS, *TABLES]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.performance",
        description="Measures ds4 beside other servers, and prints a Markdown table.",
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(NAMES)} (default: all)")
    add("-m", "--model", help="a folder or a hub name (default: SmolLM2-135M in 4 bits)")
    add("--llama-python", metavar="PATH", help="a Python with llama-cpp-python[server] and gguf")
    add("--llama-server", metavar="PATH", help="llama.cpp's own server, for the agent part")
    add("-t", "--threads", type=int, metavar="N", help="for ds4 and llama.cpp (default: the cores)")
    add("--memory-mb", type=whole_number(1), metavar="N", help="ds4's budget, for a large model")
    add("--work", type=Path, metavar="DIR", help="for models and logs (default: ds4's cache)")
    add("--repeats", type=whole_number(1), metavar="N", help="of each rate (default: 5)")
    add("--smoke", action="store_true", help="a few tokens a part, to check that they run")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in NAMES]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(NAMES)}")
    return options


def measure(setup: Setup, parts: list[str], smoke: bool) -> tuple[list[str], list[str], bool]:
    """The table's rows, the other tables and notes, and whether all went well."""
    rows, notes, passed = [], [], True
    for part in parts:
        if part == "llama" and (setup.chosen_model or not setup.llama_python):
            notes.append("`llama` was not run: it needs `--llama-python` and the default model.")
            continue
        print(f"{part}: running")
        started = time.perf_counter()
        try:
            if part in TABLES:
                notes.append(TABLES[part](setup))
            for result in PARTS[part](setup) if part in PARTS else ():
                print(result.row())
                rows.append(result.row())
                passed &= not result.missed or smoke
        except (Ds4Error, OSError) as error:
            notes.append(f"`{part}` failed: {error}")
            print(notes[-1])
            passed = False
        except KeyboardInterrupt:
            return rows, [*notes, f"The run was interrupted in `{part}`."], False
        print(f"{part}: took {time.perf_counter() - started:.0f} s")
    return rows, notes, passed


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, interrupt)
    facts = machine.describe()
    work = (options.work or cache_folder() / "performance").resolve()
    work.mkdir(parents=True, exist_ok=True)
    try:
        chosen = find_model(options.model, trusted=False).path if options.model else None
    except Ds4Error as error:
        sys.exit(str(error))
    sizes = SMOKE if options.smoke else FULL if has_metal() else FULL_ON_CPU
    setup = Setup(
        work=work,
        sizes=replace(sizes, repeats=options.repeats) if options.repeats else sizes,
        threads=options.threads or psutil.cpu_count(logical=False) or 1,
        chosen_model=chosen,
        llama_python=options.llama_python,
        llama_binary=options.llama_server,
        memory_mb=options.memory_mb,
    )
    # Only the table goes to stdout.
    with contextlib.redirect_stdout(sys.stderr):
        rows, notes, passed = measure(setup, options.parts or NAMES, options.smoke)

    if options.smoke:
        print("A smoke run: these figures mean nothing.\n")
    facts["threads"] = str(setup.threads)
    if rows:
        facts["model"] = options.model or "SmolLM2-135M, 4 bits"
        method = (
            "Medians of interleaved pairs of measurements through HTTP. Ratio is the median"
            " pair's, and Range gives the lowest, the highest and the number of pairs. A time's"
            " ratio says how many times sooner ds4 was."
        )
        notes = ["\n".join([HEADER, *rows]), method, *notes]
    print("; ".join(f"{name}: {value}" for name, value in facts.items()) + ".", *notes, sep="\n\n")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
