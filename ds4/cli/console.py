"""What the commands share: adding a parser, printing a table, and ending."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

from ds4.errors import Ds4Error
from ds4.file_limit import lenient_file_limit
from ds4.interrupts import INTERRUPTED, exit_on_interrupt

if TYPE_CHECKING:
    pass

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def new_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], None] | None
) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    return parser


@contextmanager
def as_command(program: str) -> Iterator[None]:
    """Turns an ordinary mistake into one line and an exit status."""
    try:
        with exit_on_interrupt(), lenient_file_limit():
            yield
    except Ds4Error as error:
        sys.exit(f"{program}: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable(text: str) -> str:
    """A folder's name can hold escape sequences, which must not reach the terminal."""
    return text if text.isprintable() else ascii(text)


def size_text(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.0f} MB"
