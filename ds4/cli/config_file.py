"""Reads config.toml, whose keys are the commands' flags. docs/cli.md describes the format."""

import argparse
import difflib
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import platformdirs

from ds4.cli.values import folder, user_path
from ds4.errors import Ds4Error
from ds4.settings import SpecType

VERSION = 1

Values = dict[str, Any]
"""Flags' parsed values, each under the name that argparse stores it by."""
Flags = Mapping[str, argparse.Action]
"""By their long names, without the two dashes."""

_PATH_TYPES = (Path, folder, user_path)


@dataclass(frozen=True)
class ConfigFile:
    shared: Values = field(default_factory=dict)
    models: dict[str, Values] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)


def read_config(chosen: Path | None, flags: Flags, model_flags: Flags) -> ConfigFile:
    """Only the default file may be absent. `model_flags` are those that a model's table takes."""
    if chosen is None and os.environ.get("DS4_CONFIG"):
        chosen = user_path(os.environ["DS4_CONFIG"])
    path = chosen or platformdirs.user_config_path("ds4") / "config.toml"
    try:
        return _interpret(tomllib.loads(path.read_text("utf-8-sig")), path, flags, model_flags)
    except OSError as error:
        if chosen is None and isinstance(error, FileNotFoundError | NotADirectoryError):
            return ConfigFile()
        raise Ds4Error(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise Ds4Error(f"{path} is not UTF-8 ({error}); save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Ds4Error(f"{path} is not valid TOML: {error}") from error
    except argparse.ArgumentTypeError as error:
        raise Ds4Error(f"{path}: {error}") from error


def _interpret(document: Values, path: Path, flags: Flags, model_flags: Flags) -> ConfigFile:
    version, tables = document.pop("version", VERSION), document.pop("models", {})
    if str(version) != str(VERSION):
        raise argparse.ArgumentTypeError(f"this ds4 reads version {VERSION}, not {version!r}")
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise argparse.ArgumentTypeError('each model needs a table of its own: [models."NAME"]')
    base = path.absolute().parent
    config = ConfigFile(_read_table(document, flags, base, ""))
    for name, table in tables.items():
        place = f' in [models."{name}"]'
        aliases = table.pop("aliases", [])
        for alias in aliases if isinstance(aliases, list) else [aliases]:
            if not isinstance(alias, str) or not alias.strip():
                raise argparse.ArgumentTypeError(f"aliases{place} needs names, not {alias!r}")
            if alias.lower() in map(str.lower, config.aliases):
                raise argparse.ArgumentTypeError(f"the alias {alias!r} is given twice")
            config.aliases[alias] = name
        for key in table:
            if _flag_name(key) in flags.keys() - model_flags.keys():
                raise argparse.ArgumentTypeError(f"{key}{place} goes above the first table")
        config.models[name] = _read_table(table, model_flags, base, place)
    return config


def _flag_name(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def _read_table(table: Values, flags: Flags, base: Path, place: str) -> Values:
    values, keys = {}, dict[str, str]()
    for key, value in table.items():
        if isinstance(value, dict):
            raise argparse.ArgumentTypeError(
                f'{key}{place} cannot be a table; write a model\'s as [models."NAME"], with quotes'
            )
        if (action := flags.get(_flag_name(key))) is None:
            close = difflib.get_close_matches(_flag_name(key).lower(), [*flags, "aliases"], 1)
            advice = f"; did you mean {close[0]}?" if close and close[0] != key else ""
            raise argparse.ArgumentTypeError(f"{key!r}{place} is not a setting{advice}")
        if keys.setdefault(action.dest, key) != key:
            raise argparse.ArgumentTypeError(f"{keys[action.dest]} and {key}{place} set the same")
        try:
            values[action.dest] = _read_value(action, value, base)
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise argparse.ArgumentTypeError(f"{key}{place}: {error}") from error
    return values


def _read_value(action: argparse.Action, value: Any, base: Path) -> Any:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise ValueError(f"needs true or false, without quotes, not {value!r}")
        return value == action.const
    if isinstance(action, argparse._AppendAction):
        namespace = argparse.Namespace()
        for item in value if isinstance(value, list) else [value]:
            action(argparse.ArgumentParser(), namespace, _read_one(action, item, base))
        return getattr(namespace, action.dest, [])
    if isinstance(value, list) and action.metavar == "LIST":
        value = ",".join(map(str, value))
    return _read_one(action, value, base)


def _read_one(action: argparse.Action, value: Any, base: Path) -> Any:
    if type(value) not in (str, int, float) or "\0" in str(value):
        raise ValueError(f"needs a number or a string, not {value!r}")
    text = str(value)
    # A path starts from the file's own folder. A folder of models may be on an absent disk.
    if action.type in _PATH_TYPES:
        return base / user_path(text)
    if action.dest in ("model", "draft_model") and text.startswith("."):
        return str(base / text)
    parsed = action.type(text) if callable(action.type) else text
    # Settings checks this too, but its error could not name the file.
    if action.dest == "spec_type" and not set(parsed) <= set(get_args(SpecType)):
        raise ValueError(f"--spec-type takes {', '.join(get_args(SpecType))}, not {value!r}")
    if action.choices and parsed not in action.choices:
        raise ValueError(f"needs one of {', '.join(map(str, action.choices))}, not {value!r}")
    return parsed
