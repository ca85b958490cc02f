"""python -m scripts.soak"""

import argparse
import asyncio
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import httpx2

from ds4.cli.values import whole_number
from scripts.soak.oracle import Oracle
from scripts.soak.run import Soak
from scripts.soak.server import Server, SoakError
from tests.support.architectures import CACHE_KINDS


def main() -> int:
    # Under nohup the server would inherit an ignored SIGHUP, and rightly not stop on it.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    parser = argparse.ArgumentParser(
        prog="python -m scripts.soak",
        description="Load a ds4-server of its own on loopback, and check every answer.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--clients", type=whole_number(1, 64), default=32, help="users at once")
    add("--seconds", type=whole_number(1, 86400), default=600, help="how long the load lasts")
    add("--cache", choices=list(CACHE_KINDS), default="window", help="the tiny model's kind")
    add("--seed", type=int, default=0, help="of what the clients do")
    arguments = parser.parse_args()
    # As an interrupt, it unwinds and ends the server too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    folder = Path(tempfile.mkdtemp(prefix="ds4-soak-"))
    oracle = Oracle(folder / "model", CACHE_KINDS[arguments.cache])
    soak = Soak(Server(folder / "model", folder), oracle, arguments.clients, arguments.seed)
    failure = None
    try:
        asyncio.run(soak.run(arguments.seconds))
    except* (SoakError, httpx2.TransportError) as errors:
        failure = errors.exceptions[0]
    finally:
        oracle.close()
    for name, count in sorted(soak.tally.items()):
        print(f"{count:8} {name}")
    if failure:
        print(f"FAILED: {type(failure).__name__}: {failure}\nThe server's log is in {folder}")
        return 1
    shutil.rmtree(folder)
    print("passed: no wrong answer, failed reply, hang, logged exception or broken budget")
    return 0


if __name__ == "__main__":
    sys.exit(main())
