"""How large a request's grammars may be.

Compiling cannot be interrupted, and its time grows with the square of the number of subschemas.
At these limits it takes a few seconds.
"""

from collections.abc import Mapping

from ds4.chat.grammar.lark import SchemaError, properties
from ds4.chat.grammar.simplify import subschemas

MAX_SUBSCHEMAS = 10_000
"""In all the schemas that one request has enforced. Each property, item or alternative is one."""
MAX_OPTIONAL_PROPERTIES = 1000
"""In one object."""
MAX_INPUT_GRAMMAR_CHARACTERS = 100_000
"""In all the grammars of one request's custom tools."""
MAX_GRAMMAR_CHARACTERS = 2_000_000
"""In one grammar as it is compiled, which holds each schema's whole JSON."""
MAX_ITEMS_IN_ROW = 8 * MAX_OPTIONAL_PROPERTIES
"""The parser tracks four items for each property that may come next."""


class GrammarBudget:
    """What one request has used. A call past a limit raises SchemaError, and uses nothing."""

    def __init__(self) -> None:
        self._subschemas = self._characters = 0

    def add_schema(self, schema: Mapping[str, object]) -> None:
        count = self._subschemas
        for node in subschemas(schema):
            if (count := count + 1) > MAX_SUBSCHEMAS:
                raise SchemaError(f"the request's schemas have over {MAX_SUBSCHEMAS} subschemas")
            if (optional := _optional_properties(node)) > MAX_OPTIONAL_PROPERTIES:
                raise SchemaError(
                    f"an object has {optional} optional properties,"
                    f" and at most {MAX_OPTIONAL_PROPERTIES} can be enforced"
                )
        self._subschemas = count

    def add_input_grammar(self, definition: str) -> None:
        if self._characters + len(definition) > MAX_INPUT_GRAMMAR_CHARACTERS:
            most = MAX_INPUT_GRAMMAR_CHARACTERS
            raise SchemaError(f"the request's grammars have over {most} characters")
        self._characters += len(definition)


def check_grammar_length(lark: str) -> None:
    if len(lark) > MAX_GRAMMAR_CHARACTERS:
        raise SchemaError(f"its grammar has over {MAX_GRAMMAR_CHARACTERS} characters")


def _optional_properties(node: Mapping[str, object]) -> int:
    required = node.get("required")
    names = map(str, required) if isinstance(required, list) else ()
    return len(properties(node).keys() - names)
