"""Settings from the flags, then a model's table in the config file, then the rest of that file."""

import argparse
import logging
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ds4.cli.config_file import Flags, Values, read_config
from ds4.cli.options import add_prompt_options, add_settings, read_settings
from ds4.cli.server_options import add_server_options
from ds4.model.library.names import matching_names, suggestion
from ds4.settings import Settings

if TYPE_CHECKING:
    from ds4.model.library.catalogue import Catalogue

log = logging.getLogger(__name__)

_OF_ONE_MODEL = {"model", "trust_remote_code", "chat_template", "adapter", "pooling", "draft_model"}
"""Outside a model's table, these are meant for the model that is named beside them."""
_OF_THE_PROCESS = {"model", "model_dirs", "memory_mb"}


class Configuration:
    def __init__(self, arguments: argparse.Namespace) -> None:
        """Reads the config file. `arguments` must come from a parser of `new_parser`."""
        everything, of_models = argparse.ArgumentParser(), argparse.ArgumentParser()
        for add in (add_settings, add_prompt_options, add_server_options):
            add(everything)
        add_settings(of_models)
        self._file = read_config(
            arguments.config, _flags(everything, set()), _flags(of_models, _OF_THE_PROCESS)
        )
        self._defaults = vars(everything.parse_args([])) | vars(arguments)
        self._given = {name: getattr(arguments, name) for name in arguments.given_flags}
        self._shared = dict(self._file.shared)
        if os.environ.get("DS4_API_KEY"):
            self._shared.pop("api_key", None)
        if "model" in self._given and self._given["model"] != self._shared.get("model"):
            self._shared = _for_any_model(self._shared)
        self.arguments = argparse.Namespace(**self._defaults | self._shared | self._given)
        """Every command's flags, with the file's values for those that were not given."""

    @cached_property
    def catalogue(self) -> "Catalogue":
        from ds4.model.library.catalogue import Catalogue  # Late, because it loads MLX.

        return Catalogue(self.arguments.model_dirs or (), self._file.aliases)

    def model_name(self) -> str | None:
        """What --model or the file names, or what that stands for if it is an alias."""
        name: str | None = self.arguments.model
        aliases = {alias.lower(): target for alias, target in self._file.aliases.items()}
        return name and aliases.get(name.lower().removesuffix(":latest"), name)

    def settings(self) -> Settings:
        """Those of the default model."""
        name, table = self.model_name(), {}
        if self._file.models:
            from ds4.model.source.find import default_model

            table = self._table(full_name := self._full_name(name or default_model()))
            self._warn_of_unused_tables({full_name, *(m.name for m in self.catalogue.models())})
        return self._read(self._defaults | self._shared | table | self._given | {"model": name})

    def other_settings(self, name: str) -> Settings:
        """Those of another model than the default, by its full name."""
        defaults = self._defaults | dict.fromkeys(_OF_ONE_MODEL)
        defaults["spec_type"] = Settings().speculation.types
        shared, given = _for_any_model(self._shared), _for_any_model(self._given)
        return self._read(defaults | shared | self._table(name) | given | {"model": name})

    def _read(self, values: Values) -> Settings:
        if draft := values["draft_model"]:
            values["draft_model"] = self._file.aliases.get(draft, draft)
        return read_settings(argparse.Namespace(**values))

    def _full_name(self, name: str) -> str:
        if os.path.isdir(path := os.path.expanduser(name)):  # noqa: PTH111, PTH112
            models = self.catalogue.models()
            listed = (model.name for model in models if model.path.samefile(path))
            return next(listed, Path(os.path.abspath(path)).name)  # noqa: PTH100
        entry = self.catalogue.entry(name)
        return entry.name if entry else name

    def _warn_of_unused_tables(self, names: set[str]) -> None:
        """It is no error, because the model may be pulled later or lie on an absent disk."""
        for key in self._file.models:
            place = f'The config file\'s [models."{key}"]'
            if not (matches := matching_names(key, names)):
                log.warning("%s names no local model%s", place, suggestion(key, names))
            elif len(matches) > 1:
                log.warning("%s is ignored: it could be %s", place, " or ".join(sorted(matches)))

    def _table(self, name: str) -> Values:
        if not self._file.models:
            return {}
        names = {name, *(model.name for model in self.catalogue.models())}
        values: Values = {}
        for key, table in self._file.models.items():
            if matching_names(key, names) == [name]:
                values |= table
                # Anyone can publish a model under the same short name.
                if key != name and "trust_remote_code" in table:
                    del values["trust_remote_code"]
        return values


def _flags(parser: argparse.ArgumentParser, left_out: set[str]) -> Flags:
    return {
        spelling.removeprefix("--"): action
        for spelling, action in parser._option_string_actions.items()
        if spelling.startswith("--") and action.dest not in {"help", "config", *left_out}
    }


def _for_any_model(values: Values) -> Values:
    kept = {name: value for name, value in values.items() if name not in _OF_ONE_MODEL}
    if types := kept.pop("spec_type", None):
        general = tuple(kind for kind in types if not kind.startswith("draft-"))
        kept |= {"spec_type": general} if general else {}
    return kept
