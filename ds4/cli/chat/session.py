"""A chat: its history, and the commands that change it."""

import os
import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ds4.chat.conversation import Chat, Detail, Image, Message, Thinking
from ds4.chat.images.local import local_image
from ds4.cli.chat.backend import Backend
from ds4.cli.chat.reply import stream_reply
from ds4.cli.chat.screen import Screen
from ds4.cli.chat.transcript import save_transcript
from ds4.errors import ContextOverflowError, Ds4Error
from ds4.interrupts import on_interrupt
from ds4.prompt_file import read_prompt
from ds4.service.requests import ChatRequest, Generation, Handle

COMMANDS = {
    "/help": "show this",
    "/think": "think before answering",
    "/nothink": "answer at once",
    "/read": "FILE: send the file's text as a message",
    "/image": "FILE: show the image with your next message",
    "/model": "[NAME]: list the models, or go on with another",
    "/system": "[TEXT]: show or set the system message; /system off removes it",
    "/retry": "answer the last message again",
    "/save": "FILE: write the conversation as Markdown, or as JSON to FILE.json",
    "/clear": "start a new conversation",
    "/exit": "leave; so does Ctrl-D",
    "/quit": "the same",
}
_KEYS = {
    "Ctrl-C": "interrupt the reply, or clear the line",
    "Enter": "while the model thinks: answer now",
    "Alt-Enter": "start a new line",
    "Up": "recall an earlier message",
    "Tab": "complete a command, a file or a model",
}
# A line that starts with a path, or with a space, is a message.
_COMMAND = re.compile(r"(/[A-Za-z]+)(?:\s+(.*?))?\s*", re.DOTALL)


@dataclass
class Session:
    backend: Backend
    screen: Screen
    system: tuple[Message, ...]
    generation: Generation
    is_impatient: Callable[[], bool] = bool
    """Asked while the model thinks. True closes the thought."""
    detail: Detail = "auto"

    def __post_init__(self) -> None:
        self._turns: tuple[Message, ...] = ()
        self._asked: tuple[Message, ...] = ()
        """The turns of the last request, whether or not it was answered."""
        self._thinking = Thinking()
        self._warming: Handle | None = None
        self._images: tuple[Image, ...] = ()
        """Those that will go with the next message."""

    def attach(self, *images: Image) -> None:
        """Raises Ds4Error if the model cannot see."""
        for image in images:
            if not self.backend.sees:
                raise Ds4Error(f"{self.backend.name} cannot see images.")
            self._images += (image,)
            self.screen.note(f"{image.place} will go with your next message.")

    def run(self, lines: Iterable[str]) -> None:
        self.screen.note(f"{self._describe_model()} /help lists commands.")
        # A Ctrl-C that comes just after a reply has ended must not end the chat.
        with on_interrupt(lambda: None):
            for line in lines:
                if line.rstrip() in ("/exit", "/quit"):
                    return
                try:
                    self._take(line)
                except Ds4Error as error:
                    self.screen.warn(str(error))

    def warm(self, typed: str) -> None:
        """Has the model read the message typed so far. An empty one only ends that work."""
        earlier, self._warming = self._warming, None
        if typed.strip() and not _COMMAND.fullmatch(typed):
            request = self._request(self._turns_with(typed))
            request = replace(request, generation=replace(request.generation, max_tokens=0))
            with suppress(Ds4Error):  # It is reported if the message is sent.
                self._warming = self.backend.submit(request, lambda event: None)
        if earlier:
            earlier.close()

    def _take(self, line: str) -> None:
        command = _COMMAND.fullmatch(line)
        match command.groups("") if command else None:
            case None if line.strip():
                self._send(line)
            case ("/help", ""):
                for name, meaning in (COMMANDS | _KEYS).items():
                    self.screen.note(f"{name:<11}{meaning}")
            case ("/think" | "/nothink" as name, ""):
                self._set_thinking(name == "/think")
            case ("/read", name):
                self._send(read_prompt(_find_file(name, "/read")))
            case ("/image", name):
                self.attach(local_image(_find_file(name, "/image"), name, self.detail))
            case ("/model", name):
                self._set_model(name)
            case ("/system", text):
                self._set_system(text)
            case ("/retry", ""):
                self._retry()
            case ("/save", name):
                self._save(name)
            case ("/clear", ""):
                self._turns = self._asked = self._images = ()
                self.screen.note("Started a new conversation.")
            case (name, _) if name in COMMANDS:
                raise Ds4Error(f"{name} goes on a line of its own.")
            case (name, _):
                raise Ds4Error(f"There is no {name}: see /help. To send it, put a space before it.")

    def _set_thinking(self, enabled: bool) -> None:
        if enabled and not self.backend.thinks:
            raise Ds4Error(f"{self.backend.name} is not a thinking model.")
        self._thinking = Thinking(enabled)
        self.screen.note(f"Thinking is {'on' if enabled else 'off'}.")

    def _describe_model(self) -> str:
        context = self.backend.context
        return self.backend.name + (f", {context} tokens of context." if context else ".")

    def _set_model(self, name: str) -> None:
        if not name:
            for known in self.backend.model_names():
                self.screen.note(f"{'*' if known == self.backend.name else ' '} {known}")
            return
        self.screen.note(f"Switching to {name}...")
        self.backend.switch(name)
        if not self.backend.thinks:
            self._thinking = Thinking()
        self.screen.note(self._describe_model())
        if self._images and not self.backend.sees:
            self._images = ()
            self.screen.warn("It cannot see images, so none will go with your next message.")

    def _set_system(self, text: str) -> None:
        if text:
            self.system = () if text == "off" else (Message("system", text),)
        said = f"The system message is: {self.system[0].content}" if self.system else None
        self.screen.note(said or "There is no system message.")

    def _retry(self) -> None:
        if not self._asked:
            raise Ds4Error("There is no message to answer again.")
        sampling = self.generation.sampling
        if sampling.seed is not None:
            # The same seed would give the same answer.
            sampling = replace(sampling, seed=(sampling.seed + 1) % 2**64)
            self.generation = replace(self.generation, sampling=sampling)
        self._answer(self._asked)

    def _save(self, name: str) -> None:
        path = _find_file(name, "/save")
        save_transcript(path, self.backend.name, self.system + self._turns)
        self.screen.note(f"Saved the conversation to {path}.")

    def _send(self, text: str) -> None:
        self._answer(self._turns_with(text))

    def _turns_with(self, text: str) -> tuple[Message, ...]:
        return (*self._turns, Message("user").with_parts((*self._images, text)))

    def _request(self, turns: tuple[Message, ...]) -> ChatRequest:
        return ChatRequest(Chat(self.system + turns, thinking=self._thinking), self.generation)

    def _answer(self, turns: tuple[Message, ...]) -> None:
        self._asked = turns
        try:
            reply = stream_reply(self.backend, self._request(turns), self.screen, self.is_impatient)
        except ContextOverflowError as error:
            advice = "shorten it, or /clear the conversation" if self._turns else "shorten it"
            raise Ds4Error(
                f"The context is full ({error}). Up recalls your message: {advice}."
            ) from error
        if reply.began or not reply.interrupted:
            # The images of a message that failed wait for the next one, as Up recalls only text.
            sent = [image for _, image in turns[-1].images]
            self._images = tuple(new for new in self._images if not any(new is old for old in sent))
        if reply.answer:
            # The reasoning is left out, as the background rebuild expects.
            self._turns = (*turns, Message("assistant", reply.answer))
        elif reply.began:
            # Some templates refuse an assistant's message that has no answer.
            self._turns = turns
        if reply.interrupted:
            # The terminal has echoed ^C, so the note starts a new line.
            self.screen.note(f"\nInterrupted{'' if reply.began else '; the message is left out'}.")


def _find_file(name: str, command: str) -> Path:
    if not name:
        raise Ds4Error(f"{command} needs the name of a file.")
    names = [name]
    # A file that is dropped on a terminal arrives quoted as for a shell.
    with suppress(ValueError):
        if len(words := shlex.split(name)) == 1:
            names += words
    # pathlib would raise on an unknown ~user or an overlong name.
    paths = [os.path.expanduser(name) for name in names]  # noqa: PTH111
    path = next(filter(os.path.exists, paths), paths[-1 if name[0] in "'\"" else 0])
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise Ds4Error(f"{path} is not a regular file.")
    return Path(path)
