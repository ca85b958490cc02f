"""The flags that the commands share. Each sets the field of Settings that it is stored under."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn, get_args

from ds4.cli.speculation import add_speculation, read_speculation
from ds4.cli.values import folder, number, user_path, whole_number
from ds4.settings import Pooling, Settings

_DEFAULTS = Settings()


class _Parser(argparse.ArgumentParser):
    _given: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._given = sys.argv[1:] if args is None else args
        self._seen: set[str] = set()
        parsed, rest = super().parse_known_args(args, namespace)
        # A value cannot tell whether its flag was given, and those that were beat the config file.
        parsed.given_flags = self._seen | getattr(parsed, "given_flags", set())
        parsed.words = list(self._given)
        return parsed, rest

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.option_strings:
            self._seen.add(action.dest)
        return super()._get_values(action, arg_strings)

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


class _Flags:
    """A section of --help."""

    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self.add = parser.add_argument_group(title).add_argument

    def count(self, names: str, least: int, help: str, unit: str = "N", **options: Any) -> None:
        """Adds a flag for a whole number, and gives its help the default that Settings has."""
        flag = self.add(*names.split(), type=whole_number(least), metavar=unit, **options)
        default = getattr(_DEFAULTS, flag.dest)
        flag.help = help if default is None else f"{help} (default: {default})"


def add_config(add: Callable[..., object]) -> None:
    add(
        "--config",
        type=user_path,
        metavar="FILE",
        help="a TOML file of flags (default: the user's)",
    )


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("chat").add_argument
    add("--system", metavar="TEXT", help="the system message (default: none)")
    add("--seed", type=whole_number(0, 2**64 - 1), metavar="N", help="make sampling repeatable")
    add("--local", action="store_true", help="load the model here even if a server is running")


def add_settings(parser: argparse.ArgumentParser) -> None:
    add_config(parser.add_argument)
    _add_model(_Flags(parser, "model"))
    _add_sampling(_Flags(parser, "sampling, where a request does not say (default: the model's)"))
    _add_engine(_Flags(parser, "engine"))
    _add_checkpoints(_Flags(parser, "checkpoints"))
    add_speculation(parser)


def read_settings(arguments: argparse.Namespace) -> Settings:
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Settings)}
    given["speculation"] = read_speculation(arguments)
    given["model_dirs"] = tuple(arguments.model_dirs or ())
    return Settings(**{name: value for name, value in given.items() if value is not None})


def _add_model(flags: _Flags) -> None:
    add, count = flags.add, flags.count
    add("-m", "--model", help="a folder, or a local or hub name (default: one for this machine)")
    add_model_dirs(add)
    add("--trust-remote-code", action="store_true", help="run Python code that the model ships")
    add("--adapter", type=user_path, metavar="PATH", help="apply a LoRA that mlx-lm trained")
    add("--chat-template", type=Path, metavar="FILE", help="replace the model's Jinja template")
    add("--pooling", choices=get_args(Pooling), help="for embeddings (default: the model's own)")
    count("-c --ctx", 2, "context in tokens (default: the model's, if it fits)", dest="context")
    count("-n --tokens --max-tokens", 1, "reply limit where a request sets none", dest="max_tokens")
    add("--think", action="store_true", default=None, help="think unless told not to (default)")
    add("--nothink", dest="think", action="store_false", help="think only when a request asks")
    count("--reasoning-budget", -1, "thinking tokens where a request sets none; -1 is no limit")


def _add_sampling(flags: _Flags) -> None:
    """The names are llama-server's."""
    add = partial(flags.add, metavar="X")
    add("--temp", dest="temperature", type=number(0, 100), help="temperature; 0 is greedy")
    add("--top-p", type=number(0, 1), help="keep the likeliest tokens up to this sum")
    flags.count("--top-k", 0, "keep this many of the likeliest tokens; 0 keeps all")
    add("--min-p", type=number(0, 1), help="drop tokens below X times the likeliest")
    add("--repeat-penalty", dest="repetition_penalty", type=number(1e-6, 100), help="1 is off")
    add("--presence-penalty", type=number(-2, 2), help="for a token that the reply has used")
    add("--frequency-penalty", type=number(-2, 2), help="for each use of a token in the reply")


def _add_engine(flags: _Flags) -> None:
    add, count = flags.add, flags.count
    add("--kernels", choices=("auto", "off"), help="off runs stock MLX ops (default: auto)")
    count("-t --threads", 1, "threads for the CPU kernels (default: one per core)")
    count("--max-batch", 1, "replies generated at once")
    count("--prefill-chunk", 1, "most prompt tokens in one step")
    count("--step-timeout", 1, "fail requests when a step takes longer", "SECONDS")
    count("--memory-mb", 1, "budget for weights and caches (default: by the machine)", "MB")
    add("--kv-bits", type=int, choices=(8, 4), help="quantize the KV cache (default: off)")
    add("--no-wire", dest="wire_memory", action="store_false", help="let macOS page out weights")
    add("--trace", type=Path, metavar="FILE", help="append prompts and output as JSON lines")


def _add_checkpoints(flags: _Flags) -> None:
    add, count = flags.add, flags.count
    count("--checkpoint-mb", 0, "their memory; 0 keeps none (default: part of the budget)", "MB")
    add(
        "--rebuild",
        choices=("background", "lazy"),
        help="prefill the next turn while idle, or only when it is asked for (default: background)",
    )
    add_disk_folder(add)
    count("--kv-disk-space-mb", 0, "their disk space; 0 writes none", "MB")
    count("--kv-cache-min-tokens", 1, "shortest prefix to keep on disk")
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


def add_model_dirs(add: Callable[..., object]) -> None:
    add(
        "--model-dir",
        dest="model_dirs",
        type=folder,
        action="append",
        metavar="DIR",
        help="also look for models in this folder; may be repeated",
    )
