"""Types for flags' values."""

import argparse
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path


def number(least: float, most: float = inf, kind: type[float] = float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= kind(text) <= most:
                return kind(text)
        noun = "a whole number" if kind is int else "a number"
        bounds = f"of at least {least}" if most == inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"needs {noun} {bounds}, not {text!r}")

    return parse


whole_number = partial(number, kind=int)


def folder(text: str) -> Path:
    # pathlib would raise on an unknown ~user or an overlong name.
    if not os.path.isdir(path := os.path.expanduser(text)):  # noqa: PTH111, PTH112
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(path).absolute()


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111
