"""Compiles chat templates as transformers does, in a sandbox that keeps them from Python."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _compile_jinja_template

from ds4.errors import ModelError

_DICT_ATTRIBUTES = frozenset(dir(dict))


class Assignable(dict[str, Any], Namespace):
    """A message whose fields a template may set, as templates written for llama.cpp do.

    Jinja lets a template set the attributes of a Namespace only.
    """

    __getattribute__ = object.__getattribute__


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Vetting these look-ups would take most of a rendering's time, and they yield only data.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if issubclass(type(obj), (Namespace, LoopContext)) and not attribute.startswith("_"):
            value = getattr(obj, attribute, None)
            if type(value) in (str, int, bool, dict):
                return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Templates written for llama.cpp keep queues in lists.
        queues = type(obj) is list and attr in ("append", "pop")
        return queues or super().is_safe_attribute(obj, attr, value)


def compile_templates(sources: Mapping[str, str]) -> dict[str, jinja2.Template]:
    """Takes and returns templates by name, the default first. Raises a ModelError on bad syntax."""
    # transformers' own renderer is not used, because it has no way to pass in a clock.
    theirs = _compile_jinja_template("").environment
    sandbox = _Sandbox(
        trim_blocks=theirs.trim_blocks,
        lstrip_blocks=theirs.lstrip_blocks,
        extensions=[type(extension) for extension in theirs.extensions.values()],
    )
    sandbox.globals.update(theirs.globals)
    sandbox.filters.update(theirs.filters, from_json=json.loads, tojson=_to_json)
    names = sorted(sources, key=lambda name: name != "default")
    try:
        return {name: sandbox.from_string(sources[name]) for name in names}
    except jinja2.TemplateSyntaxError as error:
        raise ModelError(f"the chat template is broken at line {error.lineno}: {error}") from error


def _to_json(value: Any, *args: Any, **options: Any) -> Any:
    """Also takes the result of `map`, which is a list in llama.cpp and a generator in Jinja."""
    to_json = _compile_jinja_template("").environment.filters["tojson"]
    return to_json(list(value) if isinstance(value, Iterator) else value, *args, **options)
