"""ds4-bench's command line."""

import argparse
import math
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from ds4.bench.engine.sweep import CTX_MAX, CTX_START, Sweep
from ds4.bench.suites import SUITES

TIMEOUT = 600.0

_DESCRIPTION = """\
Benchmarks an OpenAI-compatible server, or ds4's engine with no server.

  ds4-bench --quick                         start a ds4-server and measure it
  ds4-bench --url localhost:8080 --out DIR  measure a running server
  ds4-bench -m MODEL --prompt-file F        sweep the engine over context lengths, as CSV
  ds4-bench versus -m MODEL                 ds4 beside mlx_lm.server, as a table to share
  ds4-bench compare A B                     draw two reports side by side
"""


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Flags that were not given are None. `mode` is compare, versus, engine or server."""
    if arguments and arguments[0] == "compare":
        return _compare_parser().parse_args(arguments[1:], argparse.Namespace(mode="compare"))
    if arguments and arguments[0] == "versus":
        return _versus_parser().parse_args(arguments[1:], argparse.Namespace(mode="versus"))
    parser = argparse.ArgumentParser(
        prog="ds4-bench",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"ds4 {version('ds4')}")
    parser.add_argument(
        "-m", "--model", help="a folder or a hub name; with --url, the name to send in requests"
    )
    groups = _server_flags(parser), _engine_flags(parser), _loading_flags(parser)
    options = parser.parse_args(arguments)
    server, engine, loading = (
        [flag.option_strings[-1] for flag in group if getattr(options, flag.dest) is not None]
        for group in groups
    )
    if server and engine:
        parser.error(f"{engine[0]} is for engine mode and {server[0]} for server mode: use one")
    if options.spec_type is not None:
        loading.append("--spec-type")
    if options.url is not None and loading:
        parser.error(f"{loading[0]} cannot change the running server at --url")
    if options.api_key is not None and options.url is None:
        parser.error("--api-key needs --url")
    if options.system is not None and options.chat_prompt_file is None:
        parser.error("--system needs --chat-prompt-file")
    options.mode = "engine" if engine else "server"
    return options


def _server_flags(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    add = parser.add_argument_group("server mode").add_argument
    return [
        add("--url", help="the server's address (default: start a ds4-server)"),
        add("--api-key", metavar="KEY", help="sent as a bearer token, and never recorded"),
        *_run_flags(add),
        add("--only", type=_suites, action="extend", metavar="A,B", help=", ".join(SUITES)),
        add(
            "--tools-as-text",
            action="store_const",
            const=True,
            help="in the agent suite, list the tools in the system prompt",
        ),
        add("--spec-type", choices=("auto", "none"), help="for the ds4-server that is started"),
    ]


def _run_flags(add: Callable[..., argparse.Action]) -> list[argparse.Action]:
    return [
        add("--out", type=Path, metavar="DIR", help="for the report (default: a new folder here)"),
        add("--quick", action="store_const", const=True, help="a short run, without repeats"),
        add(
            "--timeout",
            type=_at_least(0.001, float),
            metavar="SECONDS",
            help=f"the deadline of each request (default: {TIMEOUT:g})",
        ),
    ]


def _engine_flags(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    group = parser.add_argument_group("engine mode", "Any of these flags selects it.")
    source = group.add_mutually_exclusive_group().add_argument

    def count(*names: str, help: str, least: int = 1) -> argparse.Action:
        return group.add_argument(*names, type=_at_least(least, int), metavar="N", help=help)

    return [
        source("--prompt-file", type=Path, metavar="F", help="raw text (default: made-up prose)"),
        source("--chat-prompt-file", type=Path, metavar="F", help="text for one user message"),
        group.add_argument("-sys", "--system", metavar="TEXT", help="that chat's system message"),
        count("--ctx-start", help=f"the first frontier (default: {CTX_START})"),
        count("--ctx-max", help=f"the last (default: {CTX_MAX}, or the model's context if less)"),
        count("--step-incr", help=f"tokens between frontiers (default: {Sweep.step_incr})"),
        group.add_argument(
            "--step-mul", type=_at_least(1, float), metavar="X", help="above 1, multiply instead"
        ),
        count(
            "--gen-tokens",
            "--tokens",
            "-n",
            help=f"tokens to decode at each frontier (default: {Sweep.gen_tokens})",
            least=0,
        ),
        group.add_argument("--csv", type=Path, metavar="F", help="write here, not to stdout"),
    ]


def _loading_flags(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    add = parser.add_argument_group("loading the model", "As for ds4-server.").add_argument
    return [
        add("--kernels", choices=("auto", "off")),
        add("-t", "--threads", type=_at_least(1, int), metavar="N"),
        add("--prefill-chunk", type=_at_least(1, int), metavar="N"),
        add("--trust-remote-code", action="store_const", const=True),
        add("--chat-template", type=Path, metavar="FILE"),
    ]


def _versus_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ds4-bench versus",
        description="Measures mlx_lm.server and then ds4 on one model, and prints a Markdown table"
        " with the machine, the versions and the kernels' verdicts.",
        allow_abbrev=False,
    )
    parser.add_argument("-m", "--model", help="a folder or a hub name (default: ds4's)")
    parser.add_argument("--kernels", choices=("auto", "off"), default="auto", help="for ds4")
    _run_flags(parser.add_argument)
    return parser


def _compare_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ds4-bench compare", description="Draws two reports side by side, with B / A ratios."
    )
    for name in "ab":
        parser.add_argument(name, type=Path, metavar=name.upper(), help="report.json or its folder")
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="for compare.html (default: here)"
    )
    return parser


def _at_least(least: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < math.inf:
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} of at least {least:g}")
        return value

    return convert


def _suites(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in SUITES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SUITES)}")
    return names
