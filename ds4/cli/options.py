"""The flags that the commands share. Each sets the field of Settings that it is stored under."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from ds4.cli.speculation import add_speculation, read_speculation
from ds4.cli.values import number, whole_number
from ds4.settings import Settings

_DEFAULTS = Settings()


class _Parser(argparse.ArgumentParser):
    _given: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._given = sys.argv[1:] if args is None else args
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        # argparse takes an unknown flag's value for the name of a command, and blames the value.
        for flag, value in pairwise(self._given):
            unknown = flag.startswith("-") and flag.split("=")[0] not in self._option_string_actions
            if unknown and f"invalid choice: {value!r}" in message:
                super().error(f"unrecognized arguments: {flag} {value}")
        super().error(message)


def new_parser(program: str, description: str) -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later flag shares its start.
    parser = _Parser(prog=program, description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"ds4 {version('ds4')}")
    return parser


def add_settings(parser: argparse.ArgumentParser) -> None:
    _add_model(parser.add_argument_group("model").add_argument)
    _add_sampling(parser.add_argument_group("sampling, where a request does not say").add_argument)
    _add_engine(parser.add_argument_group("engine").add_argument)
    _add_checkpoints(parser.add_argument_group("checkpoints").add_argument)
    add_speculation(parser)


def read_settings(arguments: argparse.Namespace) -> Settings:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Settings)}
    given["speculation"] = read_speculation(arguments)
    return Settings(**{name: value for name, value in given.items() if value is not None})


def _add_model(add: Callable[..., object]) -> None:
    add("-m", "--model", help="a folder or a Hugging Face name (default: one for this machine)")
    add("--trust-remote-code", action="store_true", help="run Python code that the model ships")
    add(
        "-c",
        "--ctx",
        dest="context",
        type=whole_number(2),
        metavar="N",
        help="context in tokens (default: the model's own, as far as memory allows)",
    )
    add(
        "-n",
        "--tokens",
        "--max-tokens",
        dest="max_tokens",
        type=whole_number(1),
        metavar="N",
        help="reply limit for requests that set none (default: the vendor's, or the context)",
    )
    add("--think", action="store_true", default=None, help="think unless told not to (default)")
    add("--nothink", dest="think", action="store_false", help="think only when a request asks")
    add(
        "--reasoning-budget",
        type=whole_number(-1),
        metavar="N",
        help="thinking tokens for requests that set no budget (default: -1, no limit)",
    )


def _add_sampling(add: Callable[..., object]) -> None:
    """The names are llama-server's. Each default is the model's own setting."""
    add("--temp", dest="temperature", type=number(0, 100), metavar="T", help="0 is greedy")
    add("--top-p", type=number(0, 1), metavar="P", help="keep the likeliest tokens up to this sum")
    add("--top-k", type=whole_number(0), metavar="K", help="keep the K likeliest; 0 keeps all")
    add("--min-p", type=number(0, 1), metavar="P", help="drop tokens below P times the likeliest")
    add(
        "--repeat-penalty",
        dest="repetition_penalty",
        type=number(1e-6, 100),
        metavar="X",
        help="divides the logits of recent tokens; 1 is off",
    )
    add("--presence-penalty", type=number(-2, 2), metavar="X", help="for a token already used")
    add("--frequency-penalty", type=number(-2, 2), metavar="X", help="for each earlier use")


def _add_engine(add: Callable[..., object]) -> None:
    add("--kernels", choices=("auto", "off"), help="off runs stock MLX ops (default: auto)")
    add(
        "-t",
        "--threads",
        type=whole_number(1),
        metavar="N",
        help="threads for the CPU kernels (default: one per core)",
    )
    add(
        "--max-batch",
        type=whole_number(1),
        metavar="N",
        help=f"replies generated at once (default: {_DEFAULTS.max_batch})",
    )
    add(
        "--prefill-chunk",
        type=whole_number(1),
        metavar="N",
        help=f"most prompt tokens in one step (default: {_DEFAULTS.prefill_chunk})",
    )
    add(
        "--step-timeout",
        type=whole_number(1),
        metavar="SECONDS",
        help=f"fail requests when a step takes longer (default: {_DEFAULTS.step_timeout})",
    )
    add(
        "--memory-mb",
        type=whole_number(1),
        metavar="MB",
        help="budget for weights, live caches and checkpoints (default: by the machine)",
    )
    add("--kv-bits", type=int, choices=(8, 4), help="quantize the KV cache (default: off)")
    add(
        "--no-wire",
        dest="wire_memory",
        action="store_false",
        help="do not keep the model's memory resident on a Mac",
    )
    add("--trace", type=Path, metavar="FILE", help="append prompts and output as JSON lines")


def _add_checkpoints(add: Callable[..., object]) -> None:
    add(
        "--checkpoint-mb",
        type=whole_number(0),
        metavar="MB",
        help="memory for checkpoints; 0 keeps none (default: a share of the budget)",
    )
    add(
        "--rebuild",
        choices=("background", "lazy"),
        help="prefill the next turn while idle, or only when it is asked for (default: background)",
    )
    add_disk_folder(add)
    add(
        "--kv-disk-space-mb",
        type=whole_number(0),
        metavar="MB",
        help=f"disk space for checkpoints; 0 writes none (default: {_DEFAULTS.kv_disk_space_mb})",
    )
    add(
        "--kv-cache-min-tokens",
        type=whole_number(1),
        metavar="N",
        help=f"shortest prefix to keep on disk (default: {_DEFAULTS.kv_cache_min_tokens})",
    )
    add(
        "--kv-disk-bits",
        type=int,
        choices=(8,),
        help="round keys and values on disk, which changes replies slightly (default: lossless)",
    )


def add_disk_folder(add: Callable[..., object]) -> None:
    add(
        "--kv-disk-dir",
        type=Path,
        metavar="DIR",
        help="folder for checkpoints (default: in the user's cache folder)",
    )
