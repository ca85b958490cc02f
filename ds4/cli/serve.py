"""The ds4-server command."""

import logging
import os
from collections.abc import Sequence
from typing import get_args

from ds4.cli.access import add_access, read_access
from ds4.cli.console import as_command, running
from ds4.cli.log import show_log
from ds4.cli.options import add_settings, new_parser, read_settings
from ds4.cli.values import whole_number
from ds4.errors import Ds4Error
from ds4.settings import Parallel


def main(argv: Sequence[str] | None = None) -> None:
    parser = new_parser("ds4-server", "Serve a model over the OpenAI, Anthropic and Ollama APIs.")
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
    add_settings(parser)
    arguments = parser.parse_args(argv)
    show_log(logging.INFO, private=arguments.trace is None)
    with as_command(parser.prog):
        settings, access = read_settings(arguments), read_access(arguments)
        if "MLX_RANK" in os.environ:
            from ds4.cluster.serving import join, run_rank

            if link := join():
                run_rank(link, settings, arguments.parallel, arguments.host, arguments.port, access)
                return
        if arguments.parallel != "auto":
            raise Ds4Error("--parallel needs two or more ranks, started with mlx.launch")
        # Imported late, so that --help and a taken port answer at once.
        from ds4.server.run import listen, serve
        from ds4.service.models.registry import Registry

        with listen(arguments.host, arguments.port) as sock, running(settings) as service:
            serve(Registry.of(service), sock, access)


if __name__ == "__main__":
    main()
