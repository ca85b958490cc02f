"""The flags for prompting, and the choice between one answer, a chat and a token dump."""

import argparse
import logging
import sys
from pathlib import Path

from ds4.chat.conversation import Chat, Message
from ds4.cli.console import running
from ds4.cli.log import show_log
from ds4.cli.options import add_settings, read_settings
from ds4.cli.values import whole_number
from ds4.engine.request import Sampling
from ds4.errors import Ds4Error
from ds4.interrupts import INTERRUPTED
from ds4.prompt_file import decode_prompt, read_prompt
from ds4.service.requests import ChatRequest, Generation
from ds4.settings import Settings


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompt")
    add = group.add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", metavar="TEXT", help="answer this, after any piped text, and exit")
    add("--prompt-file", type=Path, metavar="FILE", help="answer the file's text and exit")
    add = group.add_argument
    add("--system", metavar="TEXT", help="the system message (default: none)")
    add("--dump-tokens", action="store_true", help="print the prompt's tokens and exit")
    add("--seed", type=whole_number(0, 2**64 - 1), metavar="N", help="make sampling repeatable")
    add_settings(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    settings, prompt = read_settings(arguments), _read_prompt(arguments)
    system = (Message("system", arguments.system),) if arguments.system else ()
    chat = None if prompt is None else Chat((*system, Message("user", prompt)))
    generation = Generation(sampling=Sampling(seed=arguments.seed))
    _show_warnings_and_slow_steps()
    if arguments.dump_tokens:
        if chat is None:
            raise Ds4Error("--dump-tokens needs a prompt: -p, --prompt-file or a pipe")
        # Here and below, imported late so that --help and a bad prompt answer at once.
        from ds4.cli.chat.tokens import dump_tokens

        dump_tokens(settings, chat)
    elif chat is None:
        _converse(settings, system, generation)
    else:
        _answer(settings, ChatRequest(chat, generation))


def _read_prompt(arguments: argparse.Namespace) -> str | None:
    """None if there is no prompt and standard input is a terminal, which means a chat."""
    if arguments.prompt_file is not None:
        return read_prompt(arguments.prompt_file)
    typed, piped = arguments.prompt or "", ""
    if sys.stdin and not sys.stdin.isatty():
        piped = decode_prompt(sys.stdin.buffer.read(), "standard input")
    elif sys.stdin and arguments.prompt is None:
        return None
    if not (piped + typed).strip():
        raise Ds4Error("the prompt is empty; give it with -p, --prompt-file or a pipe")
    return f"{piped.rstrip()}\n\n{typed}" if piped and typed else piped or typed


def _show_warnings_and_slow_steps() -> None:
    show_log(logging.WARNING)
    if sys.stderr.isatty():
        for name in ("ds4.model.source.hub", "ds4.kernels.cpu.build"):
            logging.getLogger(name).setLevel(logging.INFO)


def _answer(settings: Settings, request: ChatRequest) -> None:
    from ds4.cli.chat.reply import stream_reply
    from ds4.cli.chat.screen import Screen

    with running(settings) as service:
        if stream_reply(service, request, Screen()).interrupted:
            sys.exit(INTERRUPTED)


def _converse(settings: Settings, system: tuple[Message, ...], generation: Generation) -> None:
    from ds4.cli.chat.screen import Screen

    screen = Screen()
    screen.note("Loading the model...")
    from ds4.cli.chat.editor import typed_lines
    from ds4.cli.chat.session import Session

    with running(settings) as service:
        Session(service, screen, system, generation).run(typed_lines())
