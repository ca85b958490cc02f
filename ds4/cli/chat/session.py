"""A chat: its history, and the commands that change it."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ds4.chat.conversation import Chat, Message, Thinking
from ds4.cli.chat.reply import stream_reply
from ds4.cli.chat.screen import Screen
from ds4.errors import ContextOverflowError, Ds4Error
from ds4.interrupts import on_interrupt
from ds4.prompt_file import read_prompt
from ds4.service.requests import ChatRequest, Generation
from ds4.service.service import Service

COMMANDS = {
    "/help": "show this",
    "/think": "think before answering",
    "/nothink": "answer at once",
    "/read": "FILE: send the file's text as a message",
    "/clear": "start a new conversation",
    "/quit": "leave; so does Ctrl-D",
}
_KEYS = {
    "Ctrl-C": "interrupt the reply, or clear the line",
    "Alt-Enter": "start a new line",
    "Up": "recall an earlier message",
    "Tab": "complete a command or a file name",
}
# A line that starts with a path, or with a space, is a message.
_COMMAND = re.compile(r"(/[A-Za-z]+)(?:\s+(.*?))?\s*", re.DOTALL)


class Session:
    def __init__(
        self, service: Service, screen: Screen, system: tuple[Message, ...], generation: Generation
    ) -> None:
        self._service = service
        self._screen = screen
        self._system = system
        self._generation = generation
        self._turns: tuple[Message, ...] = ()
        self._thinking = Thinking()

    def run(self, lines: Iterable[str]) -> None:
        info = self._service.info
        self._screen.note(f"{info.name}, {info.context} tokens of context. /help lists commands.")
        # A Ctrl-C that comes just after a reply has ended must not end the chat.
        with on_interrupt(lambda: None):
            for line in lines:
                if line.rstrip() == "/quit":
                    return
                try:
                    self._take(line)
                except Ds4Error as error:
                    self._screen.warn(str(error))

    def _take(self, line: str) -> None:
        command = _COMMAND.fullmatch(line)
        match command.groups("") if command else None:
            case None if line.strip():
                self._send(line)
            case ("/help", ""):
                for name, meaning in (COMMANDS | _KEYS).items():
                    self._screen.note(f"{name:<11}{meaning}")
            case ("/think" | "/nothink" as name, ""):
                self._set_thinking(name == "/think")
            case ("/read", name):
                self._send(read_prompt(_find_file(name)))
            case ("/clear", ""):
                self._turns = ()
                self._screen.note("Started a new conversation.")
            case (name, _) if name in COMMANDS:
                raise Ds4Error(f"{name} goes on a line of its own.")
            case (name, _):
                raise Ds4Error(f"There is no {name}: see /help. To send it, put a space before it.")

    def _set_thinking(self, enabled: bool) -> None:
        if enabled and not self._service.info.thinks:
            raise Ds4Error(f"{self._service.info.name} is not a thinking model.")
        self._thinking = Thinking(enabled)
        self._screen.note(f"Thinking is {'on' if enabled else 'off'}.")

    def _send(self, text: str) -> None:
        turns = (*self._turns, Message("user", text))
        chat = Chat(self._system + turns, thinking=self._thinking)
        try:
            reply = stream_reply(self._service, ChatRequest(chat, self._generation), self._screen)
        except ContextOverflowError as error:
            advice = "shorten it, or /clear the conversation" if self._turns else "shorten it"
            raise Ds4Error(
                f"The context is full ({error}). Up recalls your message: {advice}."
            ) from error
        if reply.answer:
            # The reasoning is left out, as the background rebuild expects.
            self._turns = (*turns, Message("assistant", reply.answer))
        elif reply.began:
            # Some templates refuse an assistant's message that has no answer.
            self._turns = turns
        if reply.interrupted:
            # The terminal has echoed ^C, so the note starts a new line.
            self._screen.note(f"\nInterrupted{'' if reply.began else '; the message is left out'}.")


def _find_file(name: str) -> Path:
    if not name:
        raise Ds4Error("/read needs the name of a file.")
    names = [name]
    # A file that is dropped on a terminal arrives quoted as for a shell.
    with suppress(ValueError):
        if len(words := shlex.split(name)) == 1:
            names += words
    # pathlib would raise on an unknown ~user or an overlong name.
    paths = [os.path.expanduser(name) for name in names]  # noqa: PTH111
    path = next(filter(os.path.exists, paths), paths[0])
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise Ds4Error(f"{path} is not a regular file.")
    return Path(path)
