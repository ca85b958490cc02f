"""A server with several tiny models, as `ds4-server --model-dir` starts it."""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx2

from ds4.cli.configuration import Configuration
from ds4.cli.options import add_settings, new_parser
from ds4.model.library.catalogue import Catalogue
from ds4.service.models.loader import open_registry
from tests.server.deployment import (
    Deployment,
)
from tests.support.serving import serving

CHAT = "/v1/chat/completions"
MB = 1 << 20
HEAVY = {"intermediate_size": 4096}
"""About 6.5 MB of weights."""
ONE_AT_A_TIME = 14
ANSWERS = {"first": "Ahoy matey!", "second": "Howdy partner!"}


@contextmanager
def several(
    folder, default="first", *, keep_alive=5.0, idle=math.inf, manages=False, flags=(), **settings
):
    """`flags` are read as the command reads them, and `settings` then apply to every model."""
    parser = new_parser("ds4-server", "")
    add_settings(parser)
    plain = ["-m", str(folder / default), "--kernels", "off", "--spec-type", "none"]
    given = Configuration(parser.parse_args([*plain, *map(str, flags)]))
    with ExitStack() as stack:
        models = open_registry(
            replace(given.settings(), **settings),
            lambda name: replace(given.other_settings(name), **settings),
            Catalogue([folder]),
            idle,
        )
        stack.callback(models.pool.close)
        url = stack.enter_context(serving(models, keep_alive=keep_alive, manages=manages))
        http = stack.enter_context(httpx2.Client(base_url=url, timeout=120, trust_env=False))
        yield Deployment(None, models, url, http, stack)


def loaded(server):
    return {model.model for model in server.ollama.ps().models}


def states(server):
    return {entry["id"]: entry["state"] for entry in server.http.get("/v1/models").json()["data"]}
