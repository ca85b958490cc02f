"""Types for flags' values."""

import argparse
from collections.abc import Callable
from contextlib import suppress


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        is_whole = text.removeprefix("-").isdecimal()
        if is_whole and int(text) >= least and (most is None or int(text) <= most):
            return int(text)
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"needs a whole number {bounds}, not {text!r}")

    return parse


def number(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= float(text) <= most:
                return float(text)
        raise argparse.ArgumentTypeError(f"needs a number from {least} to {most}, not {text!r}")

    return parse
