"""How the commands log, and how they end on an ordinary mistake."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ds4.cli.private_log import PrivateFormatter
from ds4.errors import Ds4Error
from ds4.interrupts import INTERRUPTED


def show_log(level: int, private: bool = False) -> None:
    """A `private` log leaves exceptions' messages out of its tracebacks."""
    formatter = PrivateFormatter if private else logging.Formatter
    handler = logging.StreamHandler()
    handler.setFormatter(formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("ds4").setLevel(level)


@contextmanager
def one_line_errors(program: str) -> Iterator[None]:
    try:
        yield
    except Ds4Error as error:
        sys.exit(f"{program}: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
