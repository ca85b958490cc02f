"""The ds4-server command."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
    from ds4.model.library.catalogue import Catalogue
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
        idle_seconds = math.inf if arguments.idle_unload < 0 else arguments.idle_unload
        opening = (
            _one_model(settings)
            if arguments.only_model
            else _models(settings, configuration.catalogue, idle_seconds)
        )
        with listen(arguments.host, arguments.port) as sock, opening as models:
            # Imported last, the HTTP stack fits in memory that loading the tokenizer has freed.
            from ds4.server.run import serve

            serve(models, sock, access)


@contextmanager
def _one_model(settings: Settings) -> Iterator["Registry"]:
    from ds4.service.models.registry import Registry
    from ds4.service.startup import start_any

    loaded = start_any(settings)
    with always_closing(loaded.close):
        yield Registry.of(loaded)


@contextmanager
def _models(
    settings: Settings, catalogue: "Catalogue", idle_seconds: float
) -> Iterator["Registry"]:
    from ds4.service.models.loader import open_registry

    models = open_registry(settings, catalogue, idle_seconds)
    with always_closing(models.pool.close):
        yield models
    if models.pool.is_loading:
        # The checkpoints are saved, and an orderly exit would tear MLX down under the load.
        os._exit(0)


if __name__ == "__main__":
    main()
