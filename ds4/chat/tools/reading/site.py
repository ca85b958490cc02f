"""What a format's reader works with: the text, the offered tools, and the message so far."""

from collections.abc import Sequence
from dataclasses import dataclass

import regex

from ds4.chat.grammar.lark import Schema
from ds4.chat.output.builder import MessageBuilder
from ds4.chat.output.scanner import Reading, Scanner, result
from ds4.chat.tools.reading.markup import accept_similar_spaced
from ds4.chat.tools.reading.notation import Notation
from ds4.chat.tools.reading.values import ValueReader

_NAME = regex.compile(r"[\w.:/-]{1,256}")


@dataclass
class CallSite:
    scanner: Scanner
    builder: MessageBuilder
    offered_only: bool = False
    """No marker shows that a call is meant, so only a tool that was offered can be called."""
    turn_ends: Sequence[str] = ()
    """The markers at which the reply ends."""

    def tool_name(self, text: str) -> str | None:
        """The tool that a text names, with or without a namespace such as `functions.`.

        An unknown tool is still called: the client's error lets the model correct itself.
        """
        namespace, _, rest = text.partition(".")
        is_namespace = len(namespace) not in range(1, 6) and set(namespace) <= set("functions")
        plain = rest.lstrip(".") if is_namespace else text
        for name in (text, plain, text.removeprefix("functions"), text.removeprefix("function")):
            if name in self.builder.tools:
                return name
        return text if _NAME.fullmatch(text) and not self.offered_only else None

    def word(self) -> Reading[str]:
        """Reads what could be a tool's name."""
        unusual = [name for name in self.builder.tools if not _NAME.fullmatch(name)]
        yield from self.scanner.spaces()
        if name := (yield from self.scanner.accept(*sorted(unusual, key=len, reverse=True))):
            return name
        found = yield from self.scanner.match(_NAME)
        return found[0] if found else ""

    def accept_markup(self, pieces: Sequence[str]) -> Reading[str | None]:
        """Reads one of the pieces, even misspelt, unless an offered tool's name comes next."""
        word = yield from self.scanner.look(self.word())
        if word in self.builder.tools and word not in pieces:
            return None
        return (yield from accept_similar_spaced(self.scanner, pieces))

    def parameters(self, name: str) -> Schema:
        return self.builder.tools[name].parameters if name in self.builder.tools else {}

    def read_arguments(
        self, name: str, notation: Notation, *, opened: str = "", id_suffix: str = ""
    ) -> Reading[bool]:
        """Reads a call's arguments, and streams the call. False, with no call, if none are there.

        `opened` is their opening bracket, if that has been read.
        """
        started = False
        written = opened or (yield from self.scanner.look(self.scanner.accept_spaced("{", '"')))
        if self.offered_only and not written:
            return False

        def write(text: str) -> None:
            nonlocal started
            if not started:
                self.builder.start_call(name, id_suffix)
            started = True
            self.builder.add_arguments(text)

        next_calls = ['{"', *(f"{tool}(" for tool in self.builder.tools if notation.python)]
        reader = ValueReader(self.scanner, notation, write, self.parameters(name), next_calls)
        if opened:
            whole = yield from reader.read(opened, is_object=True)
        else:
            whole = yield from read_object(reader)
        if whole:
            self.builder.end_call()
        return started


def read_object(reader: ValueReader) -> Reading[bool]:
    """Reads arguments that should be an object. False if a limit cut them or none are there.

    Models also leave out the opening brace, write the object as a string, or write nothing.
    """
    scanner, notation, sink = reader.scanner, reader.notation, reader.sink
    yield from scanner.spaces()
    if (yield from scanner.accept("{")) or (
        yield from scanner.look(reader.keys.read())
    ) is not None:
        return (yield from reader.read("{", is_object=True))
    text = yield from reader.string()
    if text is None and scanner.ran_out:
        return False
    if text and text.strip():
        parts: list[str] = []
        inner = Scanner.over(text.lstrip()[1:])
        reading = ValueReader(inner, notation, parts.append, reader.keys.parameters)
        if not (text.lstrip()[0] == "{" and result(reading.read("{", is_object=True))):
            return False
        if inner.unread.strip("}] \n"):
            return False
        sink("".join(parts))
        return True
    absent = (
        text is not None
        or (yield from scanner.accept("null"))
        or (yield from scanner.look(accept_similar_spaced(scanner, (*notation.ends, "}"))))
        or (yield from scanner.accept_end())
    )
    if not absent or scanner.ran_out:
        return False
    sink("{}")
    return True
