"""Describes the installed commands and the Python API as lists of facts.

`record.py` runs this file in a release's own environment, so it imports only what is public.
"""

import argparse
import dataclasses
import inspect
import json
from importlib.metadata import entry_points
from unittest.mock import patch

import ds4

COMMANDS = (
    "ds4",
    "ds4 doctor",
    "ds4 cache",
    "ds4 cache ls",
    "ds4 cache clear",
    "ds4-server",
    "ds4-bench",
    "ds4-bench compare",
)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def flag_facts(command):
    facts = []
    for action in _parser(command)._actions:
        for flag in action.option_strings or ["(positional)"]:
            facts.append(f"{flag} takes {'no' if action.nargs == 0 else 'a'} value")
            facts += [f"{flag} takes {choice}" for choice in action.choices or ()]
            if action.option_strings and not action.required:
                facts.append(f"{flag} is optional")
    return sorted(set(facts))


def python_facts():
    facts = [f"{name} is exported" for name in ds4.__all__]
    facts += [f"Options has {key}" for key in ds4.Options.__optional_keys__]
    for name in ds4.__all__:
        value = getattr(ds4, name)
        if inspect.isfunction(value):
            facts += _signature_facts(name, value)
        elif dataclasses.is_dataclass(value):
            facts += _signature_facts(name, value)
            facts += [f"{name} has {field.name}" for field in dataclasses.fields(value)]
        elif isinstance(value, type) and issubclass(value, Exception):
            facts += [f"{name} is a {base.__name__}" for base in value.__mro__[1:-1]]
            if inspect.isfunction(value.__init__):
                facts += _signature_facts(name, value)
    for name, member in inspect.getmembers(ds4.Model):
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            facts.append(f"Model has {name}")
            if inspect.isfunction(member):
                facts += _signature_facts(f"Model.{name}", member)
    return sorted(facts)


def _signature_facts(name, function):
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in _VARIADIC]
    required = sorted(each.name for each in named if each.default is each.empty)
    facts = [f"{name} requires only {required}"]
    for position, each in enumerate(named):
        if each.kind != each.POSITIONAL_ONLY:
            facts.append(f"{name} takes {each.name} by name")
        if each.kind != each.KEYWORD_ONLY:
            facts.append(f"{name} takes {each.name} at position {position}")
        if each.default is not each.empty:
            facts.append(f"{name} has {each.name}={each.default!r}")
    return facts


def _parser(command):
    """The parser that answers the command's --help."""
    program, *words = command.split()
    [entry] = entry_points(group="console_scripts", name=program)
    with patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        try:
            entry.load()([*words, "--help"])
        except SystemExit:
            return print_help.call_args.args[0]
    raise AssertionError(f"{command} --help did not exit")


if __name__ == "__main__":
    flags = {command: flag_facts(command) for command in COMMANDS}
    print(json.dumps({"flags": flags, "python": python_facts()}))
