"""Types for flags' values."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf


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
