"""The line on which the user types."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app_session
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ds4.cli.chat.backend import Backend
from ds4.cli.chat.session import COMMANDS
from ds4.errors import Ds4Error

_PAUSE_SECONDS = 0.3


def typed_lines(backend: Backend, on_pause: Callable[[str], None]) -> Iterator[str]:
    """Ends at Ctrl-D. The history stays in memory, so that no message reaches the disk.

    `on_pause` gets the text whenever the typing pauses, and "" when the line is done with.
    """
    keys = KeyBindings()
    keys.add("escape", "enter")(_new_line)
    editor: PromptSession[str] = PromptSession(
        [("bold", "ds4> ")],
        prompt_continuation="     ",
        key_bindings=keys,
        completer=_Commands(backend),
        complete_style=CompleteStyle.READLINE_LIKE,
        output=create_output(always_prefer_tty=True),
    )

    async def await_pause(text: str) -> None:
        await asyncio.sleep(_PAUSE_SECONDS)
        if editor.default_buffer.text == text:
            on_pause(text)

    def on_change(buffer: Buffer) -> None:
        if editor.app.is_running:
            editor.app.create_background_task(await_pause(buffer.text))

    editor.default_buffer.on_text_changed += on_change
    while True:
        try:
            line = editor.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        finally:
            on_pause("")
        yield line


def pressed_enter() -> bool:
    """Whether an empty line was entered during a reply. Any other is kept for the next prompt."""
    keyboard = get_app_session().input
    keys = keyboard.read_keys()
    if [key.data for key in keys] == ["\n"]:
        return True
    store_typeahead(keyboard, keys)
    return False


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


class _Commands(Completer):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor
        command, space, rest = typed.partition(" ")
        rest = rest.lstrip()
        if space and command in ("/read", "/image", "/save"):
            return PathCompleter(expanduser=True).get_completions(Document(rest), event)
        if space and command == "/model":
            with suppress(Ds4Error):
                names = self._backend.model_names()
                return [Completion(n, -len(rest)) for n in names if rest.lower() in n.lower()]
        return [Completion(name, -len(typed)) for name in COMMANDS if name.startswith(typed)]
