"""The ds4 pull command: downloads or updates a model, and can keep a quantized copy."""

import argparse
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING

from ds4.cli.configuration import Configuration
from ds4.cli.console import Commands, aligned, new_command, size_text
from ds4.cli.log import show_log
from ds4.cli.options import add_config, add_model_dirs
from ds4.cli.values import user_path, whole_number
from ds4.errors import Ds4Error
from ds4.interrupts import STOP_SIGNALS, on_signals
from ds4.settings import Settings

if TYPE_CHECKING:
    from ds4.model.library.catalogue import Catalogue
    from ds4.model.source.download import Progress


def add_command(commands: Commands) -> None:
    parser = new_command(commands, "pull", "download or update a model, or quantize it", _run)
    add = parser.add_argument
    add("name", metavar="NAME", help="OWNER/MODEL on the Hugging Face hub")
    add("--revision", help="a branch, tag or commit; the model is then named NAME@REVISION")
    add("--bits", type=int, choices=(2, 3, 4, 5, 6, 8), help="also keep a copy, NAME-4bit for 4")
    add("--plain", action="store_true", help="with --bits, keep no tensor wider, which is quicker")
    add("--trust-remote-code", action="store_true", help="with --bits, run the model's own code")
    add("-t", "--threads", type=whole_number(1), metavar="N", help="threads for the CPU kernels")
    add_model_dirs(add)
    add_config(add)


def _run(arguments: argparse.Namespace) -> None:
    name, configuration = arguments.name, Configuration(arguments)
    if arguments.plain and not arguments.bits:
        raise Ds4Error("--plain needs --bits")
    if arguments.revision:
        if "@" in name:
            raise Ds4Error("give the revision once: after @, or with --revision")
        name += f"@{arguments.revision}"
    show_log(logging.WARNING)
    # Here and below, imported late so that --help answers at once.
    from ds4.model.source.download import progress_bars

    with progress_bars() as bars:

        def progress(status: str, done: int, total: int) -> None:
            if not total and sys.stderr.isatty():
                print(f"{status}...", file=sys.stderr)
            bars(status, done, total)

        if not (arguments.bits and _needs_no_download(name, configuration.catalogue)):
            name = _download(name, configuration.catalogue, progress)
        if arguments.bits:
            _quantize(name, configuration, arguments.trust_remote_code, progress)


def _needs_no_download(name: str, catalogue: "Catalogue") -> bool:
    """A folder, or any model that is here, can be quantized as it is."""
    return os.path.isdir(user_path(name)) or catalogue.find(name) is not None  # noqa: PTH112


def _download(name: str, catalogue: "Catalogue", progress: "Progress") -> str:
    from ds4.model.library.pull import pull_entry

    before = {model.name: model.path for model in catalogue.models() if model.origin == "hub"}
    entry = pull_entry(name, progress, catalogue)
    commit = entry.path.name[:12]
    if entry.name not in before:
        print(f"Pulled {entry.name} at {commit}")
    elif before[entry.name] == entry.path:
        print(f"{entry.name} is up to date, at {commit}")
    else:
        print(f"Updated {entry.name} from {before[entry.name].name[:12]} to {commit}")
        print("A running server may still use the old files. `hf cache prune` deletes them.")
    return entry.name


def _quantize(name: str, configuration: Configuration, trusted: bool, progress: "Progress") -> None:
    from ds4.kernels.selection import select_ops
    from ds4.model.quantize.copy import quantize
    from ds4.model.source.find import find_model

    arguments, catalogue = configuration.arguments, configuration.catalogue
    original = find_model(catalogue.expand(name), trusted, model_dirs=catalogue.model_dirs)
    ops = select_ops(Settings(kernels=arguments.kernels or "auto", threads=arguments.threads))
    # An orderly exit deletes the unfinished copy.
    with on_signals((signal.SIGINT, *STOP_SIGNALS), _stop):
        copy = quantize(original, arguments.bits, ops, progress, widen=not arguments.plain)
    rows = [
        (t.name, f"{t.weight_share:.1%}", f"{t.divergence_share:.1%}", "8 bits" * t.widened)
        for t in copy.trials
    ]
    if rows:
        print(*aligned([("TENSORS", "OF WEIGHTS", "OF DIVERGENCE", "KEPT AT"), *rows]), sep="\n")
    print(f"Wrote {copy.name}, {size_text(copy.weight_bytes)}, to {copy.path}")
    print(f"Against the original, on a fixed text of {copy.divergence.tokens} tokens:")
    results = {"this copy": copy.divergence}
    if any(trial.widened for trial in copy.trials):
        results[f"plain {arguments.bits} bits"] = copy.plain
    for label, result in results.items():
        print(
            f"  {label}: KL divergence {result.nats:.4f} nats a token, "
            f"and the same likeliest token at {result.agreement:.1%} of positions"
        )


def _stop(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)
