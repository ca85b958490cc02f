"""The ds4-server command."""

import logging
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ds4.cli.access import read_access
from ds4.cli.configuration import Configuration
from ds4.cli.console import as_command
from ds4.cli.log import show_log
from ds4.cli.options import add_settings, new_parser
from ds4.cli.server_options import add_server_options
from ds4.errors import Ds4Error
from ds4.interrupts import always_closing
from ds4.server.listening import listen
from ds4.settings import Settings

if TYPE_CHECKING:
    from ds4.service.models.registry import Registry


def main(argv: Sequence[str] | None = None) -> None:
    parser = new_parser("ds4-server", "Serve a model over the OpenAI, Anthropic and Ollama APIs.")
    add_server_options(parser)
    add_settings(parser)
    arguments = parser.parse_args(argv)
    with as_command(parser.prog):
        configuration = Configuration(arguments)
        arguments = configuration.arguments
        show_log(logging.INFO, private=arguments.trace is None)
        settings, access = configuration.settings(), read_access(arguments)
        if arguments.only_model and access.manages_models:
            raise Ds4Error("--allow-model-management cannot be used with --only-model")
        if "MLX_RANK" in os.environ:
            from ds4.cluster.serving import join, run_rank

            if link := join():
                run_rank(link, settings, arguments.parallel, arguments.host, arguments.port, access)
                return
        if arguments.parallel != "auto":
            raise Ds4Error("--parallel needs two or more ranks, started with mlx.launch")

        with listen(arguments.host, arguments.port) as sock:
            models = _load(configuration, settings)
            with always_closing(models.pool.close):
                # Imported last, the HTTP stack fits in memory that loading the tokenizer has freed.
                from ds4.server.run import serve

                serve(models, sock, access)
        if models.pool.is_loading:
            # The checkpoints are saved, and an orderly exit would tear MLX down under the load.
            os._exit(0)


def _load(configuration: Configuration, settings: Settings) -> "Registry":
    from ds4.service.models.loader import open_registry
    from ds4.service.models.registry import Registry
    from ds4.service.startup import start_any

    arguments = configuration.arguments
    if arguments.only_model:
        return Registry.of(start_any(settings))
    idle_seconds = math.inf if arguments.idle_unload < 0 else arguments.idle_unload
    return open_registry(
        settings, configuration.other_settings, configuration.catalogue, idle_seconds
    )


if __name__ == "__main__":
    main()
