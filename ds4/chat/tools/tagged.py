"""Formats that put each argument between tags, with strings unescaped."""

from dataclasses import dataclass

from ds4.chat.grammar.lark import Grammar, Schema, SchemaError, quote
from ds4.chat.output.scanner import Markers, Reading, Scanner
from ds4.chat.tools import schemas
from ds4.chat.tools.base import CallFormat, CallSite
from ds4.chat.tools.json_text import escape
from ds4.chat.tools.values import ValueWriter

_SAYS_STRING, _SAYS_OTHER = '" string="true">', '" string="false">'


@dataclass(frozen=True, kw_only=True)
class TaggedCalls(CallFormat):
    name_open: str = ""
    name_close: str = ""
    key_open: str
    key_close: str = ""
    """Empty for DSML, where the tag goes on to say whether the value is a string."""
    value_open: str = ""
    value_close: str
    gap: str = ""
    """Follows the name and each argument."""
    padding: str = ""
    """Stands on both sides of a value, and is no part of it."""

    @property
    def openers(self) -> tuple[str, ...]:
        # Qwen's models sometimes leave out the outer tag.
        return (*super().openers, *filter(None, [self.name_open]))

    def write_call(self, name: str, key: str, value: str, id: str) -> str:
        argument = self.key_open + key + self._before_value(string=True) + value
        return self._head(name) + argument + self.padding + self.value_close + self.gap

    def read(self, opener: str, site: CallSite) -> Reading[None]:
        if opener == self.name_open:
            site.scanner.rewind(site.scanner.offset - len(opener))
            site.begin(self.open)
            yield from self._read_closed_call(site)
        else:
            yield from super().read(opener, site)

    def read_call(self, site: CallSite) -> Reading[bool]:
        scanner, reply = site.scanner, site.reply
        name = yield from self._read_name(scanner)
        if name is None or not site.is_name(name):
            return False
        reply.start_call(name)
        reply.add_arguments("{")
        parameters = reply.tools[name].parameters if name in reply.tools else {}
        comma = ""
        while (yield from scanner.accept_spaced(self.key_open)):
            ends = [self.key_close] if self.key_close else [_SAYS_STRING, _SAYS_OTHER, '">']
            key, end = yield from scanner.head(Markers(*ends))
            if end is None:
                break
            if self.value_open:
                yield from scanner.accept_spaced(self.value_open)
            types = schemas.parameter_types(parameters, key)
            if end == _SAYS_STRING and (not types or "string" in types):
                types = frozenset(["string"])
            reply.add_arguments(f'{comma}"{escape(key)}": ')
            comma = ", "
            value = ValueWriter(types, reply.add_arguments)
            if not (yield from self._read_value(scanner, value)):
                return True
            value.end()
        if scanner.cut and scanner.ends_within(*self._after_argument):
            scanner.take(len(scanner.unread))
        else:
            reply.add_arguments("}")
            reply.end_call()
        return True

    def call_rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        if set(parameters) <= {"type"}:
            key = r"/[a-zA-Z_][a-zA-Z0-9_.-]{0,63}/"
            arguments = f"({quote(self.key_open)} {key} {self._value_rule(grammar, {}, {})})*"
            return grammar.rule(f"{quote(self._head(name))} {arguments}")
        options = [
            " ".join(
                f"({quote(self.key_open + key)} {self._value_rule(grammar, schema, parameters)})"
                + ("" if required else "?")
                for key, schema, required in schemas.members(branch)
            )
            or '""'
            for branch in schemas.branches(parameters, parameters)
        ]
        return grammar.rule(f"{quote(self._head(name))} ({' | '.join(options)})")

    @property
    def _after_argument(self) -> tuple[str, ...]:
        return (self.key_open, *self.close.split())

    def _head(self, name: str) -> str:
        return self.name_open + name + self.name_close + self.gap

    def _before_value(self, *, string: bool) -> str:
        close = self.key_close or (_SAYS_STRING if string else _SAYS_OTHER)
        return close + (self.gap + self.value_open if self.value_open else "") + self.padding

    def _read_name(self, scanner: Scanner) -> Reading[str | None]:
        if self.name_open and not (yield from scanner.accept_spaced(self.name_open)):
            if scanner.ends_within(self.name_open):
                scanner.take(len(scanner.unread))
            return None
        ends = [self.name_close] if self.name_close else self._after_argument
        name, end = yield from scanner.head(Markers(*ends))
        if end and not self.name_close:
            scanner.rewind(scanner.offset - len(end))
        return name.strip() if end else None

    def _read_value(self, scanner: Scanner, value: ValueWriter) -> Reading[bool]:
        """False if a limit cut the value."""
        yield from scanner.accept(self.padding)
        ends = Markers(self.padding + self.value_close, self.value_close)
        while (end := (yield from scanner.until(ends, value.write))) is not None:
            # The tag is part of the value unless the call goes on after it.
            start = scanner.offset
            goes_on = yield from scanner.accept_spaced(*self._after_argument)
            if goes_on or scanner.ends_within(*self._after_argument):
                scanner.rewind(start)
                return True
            value.write(end)
        return not scanner.cut

    def _value_rule(self, grammar: Grammar, schema: object, root: Schema) -> str:
        """From the end of a key to the end of its argument."""
        end = self.padding + self.value_close
        string, other = (quote(self._before_value(string=flag)) for flag in (True, False))
        options = []
        for branch in schemas.branches(schema, root):
            values = schemas.listed_values(branch)
            if values is not None:
                texts = [value for value in values if isinstance(value, str)]
                rest = [value for value in values if not isinstance(value, str)]
                options += [f"{string} {quote(text + end)}" for text in texts]
                options += [f"{other} {grammar.json({'enum': rest})} {quote(end)}"] if rest else []
                continue
            if branch.get("type", "string") == "string":
                options.append(f"{string} {schemas.raw_string_rule(grammar, branch, end)}")
            if branch.get("type", "" if self.key_close else "any") not in ("", "string"):
                options.append(f"{other} {grammar.json(schemas.rooted(branch, root))} {quote(end)}")
        if not options:
            raise SchemaError("enum or anyOf allows no value")
        return grammar.rule(f"({' | '.join(options)}) {quote(self.gap)}")
