"""Which model a name means, and what there is to tell about each."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ds4.engine.status import Status
from ds4.errors import RequestError
from ds4.service.info import ModelInfo
from ds4.service.models.catalogue import Catalogue, Kind, LocalModel
from ds4.service.models.pool import Abilities, Lease, Pool
from ds4.service.models.slot import Loaded, State
from ds4.service.service import Service

_KINDS = {"chat": "a chat model", "embedding": "an embedding model", "reranker": "a reranker"}


@dataclass(frozen=True)
class Listing:
    model: LocalModel
    is_default: bool
    state: State = "unloaded"
    info: ModelInfo | None = None
    """What a chat model's last load found out."""
    expires_at: float = math.inf
    """When it will be unloaded if no request comes, in seconds since the epoch."""
    loaded: Loaded | None = None
    """Only to read facts from. To run a request on it takes a lease."""

    @property
    def context(self) -> int | None:
        return self.info.context if self.info else self.model.context


class Registry:
    """Safe to use from any thread. Looking up or listing names may read the models' folders."""

    def __init__(self, default: LocalModel, pool: Pool, catalogue: Catalogue | None) -> None:
        """Without a catalogue, every name means `default`, which is never unloaded."""
        self.default = default
        self.pool = pool
        self.catalogue = catalogue

    @classmethod
    def of(cls, service: Service) -> Self:
        """Serves this one model, which the caller closes."""
        model, pool = describe(service, Path()), Pool(service.status().budget_bytes)
        pool.adopt(model, service)
        return cls(model, pool, None)

    def find(self, name: str) -> LocalModel | None:
        """The local model of that name. No path is opened, and nothing is downloaded."""
        if name.removesuffix(":latest") in (self.default.name, *self.default.aliases):
            return self.default
        found = self.catalogue.find(name) if self.catalogue and name else None
        return self.default if found and self._is_default(found) else found

    def resolve(self, name: str, kind: Kind | None = "chat") -> LocalModel:
        """An unknown name gets the default model, or else the only one of that kind.

        With `kind` None, any kind will do.
        """
        if model := self.find(name):
            if kind and model.kind != kind:
                cause = f"{model.name} is {_KINDS[model.kind]}"
                raise RequestError(f"{cause}, and this route needs {_KINDS[kind]}", "model")
            return model
        if kind is None or self.default.kind == kind:
            return self.default
        choices = [model for model in self._models() if model.kind == kind]
        if len(choices) == 1:
            return choices[0]
        remedy = f"name one of {', '.join(model.name for model in choices)}"
        if not choices:
            remedy = "get one with `ds4 pull`" if self.catalogue else "this server has one model"
        raise RequestError(f"this route needs {_KINDS[kind]}; {remedy}", "model")

    def acquire(self, model: LocalModel, keep_seconds: float | None = None) -> Lease:
        """Never blocks. The model is loaded if need be, and the lease says when it is ready."""
        return self.pool.acquire(model, keep_seconds if self.catalogue else None)

    def expire(self, model: LocalModel) -> None:
        """Unloads the model as soon as it is idle."""
        if self.catalogue:
            self.pool.expire(model.name)

    def listings(self) -> list[Listing]:
        """Every local model, the default first."""
        return list(map(self.listing, self._models()))

    def resident(self) -> list[Listing]:
        """The models that are loaded or loading. It reads no folder."""
        listings = (self.listing(slot.model) for slot in self.pool.slots().values())
        return [listing for listing in listings if listing.state != "unloaded"]

    def listing(self, model: LocalModel) -> Listing:
        listing = Listing(model, model == self.default)
        slot = self.pool.slots().get(model.name)
        if slot is None or (slot.state == "unloaded" and slot.model != model):
            return listing
        listing = replace(listing, info=slot.info)
        if self.pool.is_awaited(slot):
            return replace(listing, state="loading")
        if slot.state != "loaded" or not (slot.leases or slot.idle_seconds_left > 0):
            return listing
        expires_at = time.time() + slot.idle_seconds_left
        return replace(listing, state="loaded", expires_at=expires_at, loaded=slot.loaded)

    def abilities(self, model: LocalModel) -> Abilities:
        """Of a chat model that has not been loaded. The first call reads its tokenizer."""
        return self.pool.loader.abilities(model)

    def status(self) -> Status:
        """Of all the loaded models together."""
        return self.pool.status()

    def _models(self) -> list[LocalModel]:
        others = self.catalogue.models() if self.catalogue else []
        return [self.default, *(model for model in others if not self._is_default(model))]

    def _is_default(self, model: LocalModel) -> bool:
        default = self.default
        return model.name == default.name or model.path.resolve() == default.path.resolve()


def describe(loaded: Loaded, path: Path) -> LocalModel:
    info = loaded.info
    return LocalModel(
        name=info.name,
        path=path,
        kind="chat",
        weight_bytes=info.weight_bytes,
        modified=info.created,
        architecture=info.architecture,
        context=info.context,
        quantization=info.quantization,
        parameters=info.parameters,
        aliases=info.aliases,
    )
