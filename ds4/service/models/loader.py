"""Loads and unloads a server's models, each with the settings that are meant for it."""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ds4.allocator import return_freed_memory
from ds4.chat.discovery.thinking import find_thinker
from ds4.chat.infill import find_infill_format
from ds4.chat.prompt.escaping import Escaper
from ds4.chat.prompt.replay import SampledTurn
from ds4.chat.prompt.template import load_template
from ds4.engine.host import Host
from ds4.errors import Ds4Error, ModelError, RequestError
from ds4.model.library.catalogue import Catalogue
from ds4.model.library.local_model import LocalModel
from ds4.model.library.pull import pull
from ds4.model.library.removal import plan_removal
from ds4.model.memory import check_fit, memory_budget
from ds4.model.source.download import Progress
from ds4.model.source.find import find_model
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer
from ds4.service.models.pool import Pool
from ds4.service.models.registry import Registry, describe
from ds4.service.models.slot import Loaded
from ds4.service.service import Service
from ds4.service.startup import start_any
from ds4.settings import Settings

_MOST_REBUILD_SECONDS = 30.0
"""How long a swap waits for the leaving model's rebuilds. What they reached is saved either way."""


class Abilities(NamedTuple):
    thinks: bool = False
    can_infill: bool = False
    sees: bool = False


def open_registry(
    settings: Settings,
    other_settings: Callable[[str], Settings],
    catalogue: Catalogue,
    idle_seconds: float,
) -> Registry:
    """Loads the default model, which alone may be downloaded. Close the result's `pool`.

    `settings` are the default model's, and `other_settings` gives another's by its full name.
    """
    source = Host().find(settings)
    loaded = start_any(settings, _SharedHost(source))
    default = describe(loaded, source.path)
    for listed in catalogue.models():
        if listed.path.resolve() == source.path.resolve():
            aliases = (*default.aliases, *listed.aliases)
            default = replace(default, aliases=aliases, origin=listed.origin)
    pool = Pool(memory_budget(settings), {default.name}, idle_seconds)
    pool.adopt(default, loaded)
    loader = ModelLoader(default, settings, other_settings, catalogue)
    pool.start(loader)
    return Registry(default, pool, loader)


@dataclass
class ModelLoader:
    """The pool's `Loader`, and the registry's way to the models on disk. Its methods block."""

    default: LocalModel
    settings: Settings
    other_settings: Callable[[str], Settings]
    catalogue: Catalogue

    def __post_init__(self) -> None:
        self._calls: dict[LocalModel, list[SampledTurn]] = {}
        """The remembered tool calls of each model that has been unloaded."""
        self._abilities: dict[LocalModel, Abilities] = {}
        self._abilities_lock = threading.Lock()

    def pull(self, name: str, progress: Progress) -> None:
        """A model that is loaded goes on with its old files until its next load."""
        pull(name, progress, self.catalogue)

    def remove(self, model: LocalModel) -> None:
        try:
            removal = plan_removal(self.catalogue, model.name)
        except ModelError as error:
            raise RequestError(str(error), "model") from None
        removal.carry_out()

    def abilities(self, model: LocalModel) -> Abilities:
        """What a chat model's tokenizer and template show, without its weights."""
        with self._abilities_lock:  # Each tokenizer takes much memory while it is read.
            if model not in self._abilities:
                self._abilities[model] = self._read_abilities(model)
            return self._abilities[model]

    def check(self, model: LocalModel) -> None:
        self._source(model, self._settings_for(model))
        check_fit("it", model.weight_bytes, memory_budget(self.settings))

    def load(self, model: LocalModel) -> Loaded:
        settings = self._settings_for(model)
        loaded = start_any(settings, _SharedHost(self._source(model, settings)))
        if isinstance(loaded, Service):
            if model in self._calls:
                loaded.resume(self._calls.pop(model))
            loaded.chat_format.build_token_trie()
        gc.freeze()  # Or each full collection would stop every thread while it walks the model.
        return loaded

    def unload(self, model: LocalModel, loaded: Loaded) -> None:
        gc.unfreeze()  # A frozen cycle would keep the weights.
        if isinstance(loaded, Service):
            self._calls[model] = loaded.suspend(_MOST_REBUILD_SECONDS)
        else:
            loaded.close()

    def collect(self) -> None:
        gc.collect()
        return_freed_memory()

    def _read_abilities(self, model: LocalModel) -> Abilities:
        settings = self._settings_for(model)
        try:
            source = self._source(model, settings)
            tokenizer = load_tokenizer(source)
            thinker = find_thinker(load_template(tokenizer, settings.chat_template), tokenizer)
        except Ds4Error:
            return Abilities()  # A request for the model will be told the cause.
        infill = find_infill_format(tokenizer, Escaper(tokenizer, ()))
        return Abilities(thinker.thinks, infill is not None)

    def _settings_for(self, model: LocalModel) -> Settings:
        return self.settings if model == self.default else self.other_settings(model.name)

    def _source(self, model: LocalModel, settings: Settings) -> ModelSource:
        """The path is absolute, so it is never taken for a hub name if the folder has gone."""
        return replace(find_model(str(model.path), settings.trust_remote_code), name=model.name)


class _SharedHost(Host):
    shares_memory = True

    def __init__(self, source: ModelSource) -> None:
        self._source = source

    def find(self, settings: Settings) -> ModelSource:
        return self._source
