"""The list, ps and rm commands."""

import argparse
import sys
from collections.abc import Sequence
from datetime import UTC, datetime

from ds4.cli.configuration import Configuration
from ds4.cli.console import Commands, aligned, new_command, printable, size_text
from ds4.cli.options import add_config, add_model_dirs
from ds4.cli.values import whole_number
from ds4.errors import Ds4Error
from ds4.server.address import ServerError, running_servers

_PLACES = {"hub": "hub cache", "ds4": "ds4", "lm-studio": "LM Studio", "folder": "--model-dir"}


def add_command(commands: Commands) -> None:
    listing = new_command(commands, "list", "show the models on this machine", _list)
    listing.add_argument("--all", action="store_true", help="also say why folders were left out")
    listing.add_argument(
        "--memory-mb", type=whole_number(1), metavar="MB", help="the budget that they must fit"
    )
    running = new_command(commands, "ps", "show the models that running servers have loaded", _ps)
    removing = new_command(commands, "rm", "delete models that were pulled", _remove)
    removing.add_argument("names", nargs="+", metavar="NAME")
    removing.add_argument("-y", "--yes", action="store_true", help="delete without asking")
    for parser in (listing, removing):
        add_model_dirs(parser.add_argument)
    for parser in (listing, running, removing):
        add_config(parser.add_argument)


def _list(arguments: argparse.Namespace) -> None:
    # Here and below, imported late so that --help answers at once.
    from ds4.model.memory import memory_budget
    from ds4.settings import Settings

    configuration = Configuration(arguments)
    budget = memory_budget(Settings(memory_mb=configuration.arguments.memory_mb))
    rows = [
        (
            model.name + (f" ({', '.join(model.aliases)})" if model.aliases else ""),
            model.kind,
            size_text(model.weight_bytes),
            model.quantization or "-",
            "yes" if model.weight_bytes < budget else "no",
            _PLACES[model.origin],
        )
        for model in configuration.catalogue.models()
    ]
    headings = ("NAME", "KIND", "SIZE", "QUANTIZED", "FITS", "IN")
    _print_table(headings, rows, "There are no models here. Get one with: ds4 pull OWNER/MODEL")
    problems = configuration.catalogue.problems()
    for folder in configuration.catalogue.model_dirs:
        if not folder.is_dir():
            print(printable(f"{folder} is not a folder"), file=sys.stderr)
    if arguments.all:
        for entry, reason in problems:
            print(printable(f"Left out {entry.name}: {reason}"))
    elif problems:
        print(f"Left out: {len(problems)} that cannot run; --all says why", file=sys.stderr)


def _ps(arguments: argparse.Namespace) -> None:
    servers = running_servers(Configuration(arguments).arguments.api_key)
    rows: list[Sequence[str]] = []
    failures = []
    for server in servers:
        try:
            loaded = server.get("/api/ps")["models"]
        except ServerError as error:
            failures.append(str(error))
            continue
        place = (server.url, str(server.process.pid))
        rows += [
            (m["name"], size_text(m["size"]), str(m["context_length"] or "-"), _left(m), *place)
            for m in loaded
        ] or [("-", "-", "-", "-", *place)]
    if rows or not failures:
        headings = ("NAME", "SIZE", "CONTEXT", "UNLOADS", "SERVER", "PID")
        _print_table(headings, rows, "No server is running.")
    if failures:
        raise Ds4Error("; ".join(failures))


def _left(model: dict[str, str]) -> str:
    minutes = (datetime.fromisoformat(model["expires_at"]) - datetime.now(UTC)).total_seconds() / 60
    return "never" if minutes > 365 * 24 * 60 else f"in {max(1, round(minutes))} min"


def _remove(arguments: argparse.Namespace) -> None:
    from ds4.model.library.removal import plan_removal

    catalogue = Configuration(arguments).catalogue
    plans = {plan.name: plan for plan in (plan_removal(catalogue, n) for n in arguments.names)}
    for plan in plans.values():
        print(printable(f"{plan.name}: {size_text(plan.freed_bytes)} in {plan.path}"), flush=True)
    if not arguments.yes:
        if not (sys.stdin and sys.stdin.isatty()):
            raise Ds4Error("nothing was deleted; pass --yes to delete without being asked")
        print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Ds4Error("nothing was deleted")
    for name in plans:
        # Planned again, because revisions of one model share files.
        plan_removal(catalogue, name).carry_out()
        print(printable(f"Deleted {name}"))


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], if_empty: str) -> None:
    cells = [headings, *([*map(printable, row)] for row in rows)]
    print(*aligned(cells) if rows else [if_empty], sep="\n")
