"""The flags for prompting, and the choice between one answer, a chat and a token dump."""

import argparse
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from ds4.chat.conversation import Chat, Detail, Image, Message
from ds4.cli.chat.backend import Backend, LocalBackend
from ds4.cli.chat.remote import find_remote
from ds4.cli.configuration import Configuration
from ds4.cli.log import show_log
from ds4.cli.options import add_prompt_options, add_settings, read_settings
from ds4.engine.request import Sampling
from ds4.errors import Ds4Error
from ds4.interrupts import INTERRUPTED, always_closing
from ds4.prompt_file import decode_prompt, read_prompt
from ds4.server.address import ServerError
from ds4.service.requests import ChatRequest, Generation

if TYPE_CHECKING:
    from ds4.cli.chat.screen import Screen


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompt")
    add = group.add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", metavar="TEXT", help="answer this, after any piped text, and exit")
    add("--prompt-file", type=Path, metavar="FILE", help="answer the file's text and exit")
    add = group.add_argument
    add("--image", action="append", metavar="FILE", help="show this with the prompt; repeatable")
    add(
        "--image-detail",
        choices=get_args(Detail),
        default="auto",
        help="how finely images are seen (default: auto)",
    )
    add("--dump-tokens", action="store_true", help="print the prompt's tokens and exit")
    add_prompt_options(parser)
    add_settings(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    configuration = Configuration(arguments)
    arguments = configuration.arguments
    # Flags that contradict each other are refused before a pipe is waited for.
    read_settings(arguments)
    images = _read_images(arguments)
    prompt = _read_prompt(arguments)
    system = (Message("system", arguments.system),) if arguments.system else ()
    asked = None if prompt is None else Message("user").with_parts((*images, prompt))
    chat = None if asked is None else Chat((*system, asked))
    generation = Generation(sampling=Sampling(seed=arguments.seed))
    _show_warnings_and_slow_steps()
    if arguments.dump_tokens:
        if chat is None:
            raise Ds4Error("--dump-tokens needs a prompt: -p, --prompt-file or a pipe")
        # Here and below, imported late so that --help and a bad prompt answer at once.
        from ds4.cli.chat.tokens import dump_tokens

        dump_tokens(configuration.settings(), chat)
    elif chat is None:
        _converse(configuration, system, generation, images)
    else:
        _answer(configuration, ChatRequest(chat, generation))


def _read_images(arguments: argparse.Namespace) -> list[Image]:
    if not arguments.image:
        return []
    from ds4.chat.images.local import local_image

    return [local_image(name, name, arguments.image_detail) for name in arguments.image]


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


def _answer(configuration: Configuration, request: ChatRequest) -> None:
    from ds4.cli.chat.reply import stream_reply
    from ds4.cli.chat.screen import Screen

    screen = Screen()
    with _opened(configuration, screen, note_loading=False) as backend:
        if stream_reply(backend, request, screen).interrupted:
            sys.exit(INTERRUPTED)


def _converse(
    configuration: Configuration,
    system: tuple[Message, ...],
    generation: Generation,
    images: list[Image],
) -> None:
    from ds4.cli.chat.editor import pressed_enter, typed_lines
    from ds4.cli.chat.screen import Screen
    from ds4.cli.chat.session import Session

    screen = Screen()
    with _opened(configuration, screen, note_loading=True) as backend:
        detail = configuration.arguments.image_detail
        session = Session(backend, screen, system, generation, pressed_enter, detail)
        session.attach(*images)
        session.run(typed_lines(backend, session.warm))


@contextmanager
def _opened(
    configuration: Configuration, screen: "Screen", note_loading: bool
) -> Iterator[Backend]:
    try:
        remote = find_remote(configuration)
    except ServerError as error:
        remote = None
        screen.warn(f"Loading a copy of the model, because {error}.")
    if remote:
        screen.note(f"Using the server at {remote.server.url}.")
        yield remote
        return
    if note_loading:
        screen.note("Loading the model...")
    from ds4.service.startup import start

    backend = LocalBackend(start(configuration.settings()), configuration)
    with always_closing(backend.close):
        yield backend
