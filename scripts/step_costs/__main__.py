"""Prints the table of a decode step's costs."""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import pairwise, product
from pathlib import Path
from statistics import median, median_low
from typing import Any

from ds4.cli.values import whole_number
from scripts.step_costs import models
from scripts.step_costs.engines import Ds4, Load, MlxLm, Readings, start_ds4
from scripts.step_costs.meter import Meter, Mode

ENGINES = ("mlx-lm", "mlx-lm-best", "stock", "kernels", "stock-draft", "kernels-draft")
COLUMNS = {
    "model": "Model",
    "context_tokens": "Context",
    "streams": "Streams",
    "engine": "Engine",
    "launches": "Launches",
    "launch_ratio": "Of mlx-lm's",
    "implicit_copies": "Implicit copies",
    "weight_reads": "Weight reads",
    "kb_copied": "KB copied",
    "kv_buffers_copied": "KV buffers copied",
    "drains": "Drains",
    "states_written": "States written",
    "python_ms": "Python ms",
    "python_ratio": "Of mlx-lm's",
}
_COUNTS = ("launches", "implicit_copies", "weight_reads", "kv_buffers_copied", "drains")
_TIMED_ROUNDS = 5

Row = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.step_costs", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--streams", nargs="+", type=whole_number(1, 16), default=[1, 4, 16])
    parser.add_argument("--contexts", nargs="+", type=whole_number(2), default=[20, 2100])
    parser.add_argument("--presence-penalty", type=float, default=0.0)
    parser.add_argument("--no-time", action="store_true", help="leave out Python's time")
    parser.add_argument("--ops", action="store_true", help="list each row's launches by op")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each row")
    options = parser.parse_args()

    if not options.json:
        print(_line(COLUMNS.values()), _line(["---"] * len(COLUMNS)), sep="\n")
    meter = Meter()
    meter.install()
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            rows = list(_measure(name, models.build(name, Path(scratch)), meter, options))
        for row in sorted(rows, key=lambda row: (row["context_tokens"], row["streams"])):
            _print(row, options)


def _measure(name: str, folder: Path, meter: Meter, options: argparse.Namespace) -> Iterator[Row]:
    peer = MlxLm(folder, meter, as_server=True) if "mlx-lm" in options.engines else None
    peer_launches: dict[Load, int] = {}
    for label in sorted(options.engines, key=ENGINES.index):
        drafts = label.endswith("-draft")
        loads = [
            Load(streams, context, options.presence_penalty)
            for context, streams in product(options.contexts, options.streams)
            if streams == 1 or not drafts
        ]
        if label == "mlx-lm":
            starting = nullcontext(peer)
        elif label == "mlx-lm-best":
            starting = nullcontext(MlxLm(folder, meter, as_server=False))
        else:
            kernels = "off" if label.startswith("stock") else "auto"
            starting = start_ds4(folder, meter, kernels, drafts)
        with starting as engine:
            for load in loads:
                row = {"model": name, "engine": label, **vars(load)}
                row |= _counts(engine.run(load, Mode.COUNT), name, load)
                if not options.no_time:
                    row |= _python_time(load, engine, None if engine is peer else peer)
                if label == "mlx-lm":
                    peer_launches[load] = row["launches"]
                elif load in peer_launches:
                    row["launch_ratio"] = round(row["launches"] / peer_launches[load], 2)
                yield row


def _python_time(load: Load, engine: Ds4 | MlxLm, peer: MlxLm | None) -> Row:
    """The engines take turns, because a machine's speed drifts by more than they differ."""

    def fastest_ms(which: Ds4 | MlxLm) -> float:
        return min(step["python_ms"] for step in _steps(which.run(load, Mode.TIME)))

    rounds = [(fastest_ms(engine), peer and fastest_ms(peer)) for _ in range(_TIMED_ROUNDS)]
    ratio = peer and round(median(ours / theirs for ours, theirs in rounds), 2)
    return {"python_ms": round(median(ours for ours, _ in rounds), 2), "python_ratio": ratio}


def _steps(readings: Readings) -> list[Counter[str]]:
    return [after - before for before, after in pairwise(readings)]


def _counts(readings: Readings, model: str, load: Load) -> Row:
    """Each count is the median step's, since a cache grows now and then."""
    steps = _steps(readings)
    step = {key: median_low(each[key] for each in steps) for key in set().union(*steps)}
    states = models.recurrent_layers(model) * load.streams
    return {
        **{key: step.get(key, 0) for key in _COUNTS},
        "kb_copied": round(step.get("bytes_copied", 0) / 1024),
        "states_written": round(step.get("states_written", 0) / states, 2) if states else None,
        "ops": {key[3:]: count for key, count in step.items() if key.startswith("op ") and count},
    }


def _print(row: Row, options: argparse.Namespace) -> None:
    if options.json:
        print(json.dumps(row), flush=True)
        return
    print(_line("" if row.get(key) is None else row[key] for key in COLUMNS), flush=True)
    if options.ops:
        print("   ", ", ".join(f"{op} {count}" for op, count in Counter(row["ops"]).most_common()))


def _line(cells: Any) -> str:
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    main()
