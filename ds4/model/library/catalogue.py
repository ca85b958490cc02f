"""The models on this machine, by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ds4.errors import ModelError
from ds4.model.library.inspection import inspect_entry
from ds4.model.library.local_model import LocalModel
from ds4.model.library.names import matching_names, suggestion
from ds4.model.library.places import Entry, find_entries


@dataclass(frozen=True)
class Catalogue:
    """Each call sees the folders as they are now. None opens a name as a path or downloads."""

    model_dirs: Sequence[Path] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The name that each alias stands for."""

    def models(self) -> list[LocalModel]:
        """The models that are whole and can run, in the order of their names."""
        found: dict[str, LocalModel] = {}
        for entry in find_entries(self.model_dirs):
            if isinstance(model := inspect_entry(entry), LocalModel):
                found.setdefault(model.name, model)
        for alias, target in self.aliases.items():
            if len(names := matching_names(target, found)) == 1:
                model = found[names[0]]
                found[model.name] = replace(model, aliases=(*model.aliases, alias))
        return sorted(found.values(), key=lambda model: model.name.lower())

    def problems(self) -> list[tuple[Entry, str]]:
        """The folders that hold no usable model, each with the reason."""
        results = ((entry, inspect_entry(entry)) for entry in find_entries(self.model_dirs))
        return [(entry, result) for entry, result in results if isinstance(result, str)]

    def find(self, name: str) -> LocalModel | None:
        """The model with this full name, alias or unique short name."""
        models = {model.name: model for model in self.models()}
        names = matching_names(self.expand(name), models)
        return models[names[0]] if len(names) == 1 else None

    def entry(self, name: str) -> Entry | None:
        """Like `find`, but gives an unusable folder too, and raises if the name is ambiguous."""
        entries: dict[str, list[Entry]] = {}
        for entry in find_entries(self.model_dirs):
            entries.setdefault(entry.name, []).append(entry)
        named = [
            one for full in matching_names(self.expand(name), entries) for one in entries[full]
        ]
        chosen = [one for one in named if isinstance(inspect_entry(one), LocalModel)] or named
        if len(names := dict.fromkeys(entry.name for entry in chosen)) > 1:
            raise ModelError(f"{name} could be {' or '.join(names)}; give the full name")
        return chosen[0] if chosen else None

    def expand(self, name: str) -> str:
        """The name without Ollama's default tag, or what it stands for if it is an alias."""
        name = name.removesuffix(":latest")
        targets = {alias.lower(): target for alias, target in self.aliases.items()}
        return targets.get(name.lower(), name)

    def suggestion(self, name: str) -> str:
        """A sentence to end an error with, or nothing if no model has a similar name."""
        return suggestion(name, [*(model.name for model in self.models()), *self.aliases])
