"""The line on which the user types."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ds4.cli.chat.backend import Backend
from ds4.cli.chat.session import COMMANDS
from ds4.errors import Ds4Error


def typed_lines(backend: Backend) -> Iterator[str]:
    """Ends at Ctrl-D. The history stays in memory, so that no message reaches the disk."""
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
    while True:
        try:
            yield editor.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


class _Commands(Completer):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor
        command, space, rest = typed.partition(" ")
        rest = rest.lstrip()
        if space and command in ("/read", "/save"):
            return PathCompleter(expanduser=True).get_completions(Document(rest), event)
        if space and command == "/model":
            with suppress(Ds4Error):
                names = self._backend.model_names()
                return [Completion(n, -len(rest)) for n in names if rest.lower() in n.lower()]
        return [Completion(name, -len(typed)) for name in COMMANDS if name.startswith(typed)]
