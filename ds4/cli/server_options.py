"""The flags that only a server takes."""

import argparse
from typing import get_args

from ds4.cli.access import add_access
from ds4.cli.values import whole_number
from ds4.settings import Parallel


def add_server_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="address (default: %(default)s)")
    parser.add_argument(
        "--port", type=whole_number(0, 65535), default=8000, help="port (default: %(default)s)"
    )
    add_access(parser)
    parser.add_argument(
        "--parallel",
        choices=get_args(Parallel),
        default="auto",
        help="how to split the model among the ranks of mlx.launch (default: %(default)s)",
    )
    parser.add_argument(
        "--only-model", action="store_true", help="answer to every name with the one --model"
    )
    parser.add_argument(
        "--idle-unload",
        type=whole_number(-1, 10**9),
        default=300,
        metavar="SECONDS",
        help="unload any model but the default after this long idle; -1 is never (default: 300)",
    )
