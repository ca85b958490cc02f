"""The line on which the user types."""

from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from ds4.cli.chat.session import COMMANDS


def typed_lines() -> Iterator[str]:
    """Ends at Ctrl-D. The history stays in memory, so that no message reaches the disk."""
    keys = KeyBindings()
    keys.add("escape", "enter")(_new_line)
    editor: PromptSession[str] = PromptSession(
        [("bold", "ds4> ")],
        prompt_continuation="     ",
        key_bindings=keys,
        completer=_Commands(),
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
    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        typed = document.text_before_cursor
        if typed.startswith("/read "):
            path = Document(typed.removeprefix("/read ").lstrip())
            return PathCompleter(expanduser=True).get_completions(path, event)
        return [Completion(name, -len(typed)) for name in COMMANDS if name.startswith(typed)]
