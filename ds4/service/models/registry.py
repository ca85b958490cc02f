"""Which model a name means, and what there is to tell about each."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ds4.engine.status import Status
from ds4.errors import RequestError
from ds4.model.library.local_model import Kind, LocalModel
from ds4.service.info import ModelInfo
from ds4.service.models.pool import Lease, Pool
from ds4.service.models.slot import Loaded, State, status_of

if TYPE_CHECKING:  # It imports MLX, which the server must not reach.
    from ds4.service.models.loader import ModelLoader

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
    loaded: "Loaded | None" = None
    """Only to read facts from. To run a request on it takes a lease."""

    @property
    def context(self) -> int | None:
        info = self.loaded.info if self.loaded else self.info
        return info.context if info else self.model.context


class Registry:
    """Safe to use from any thread. Looking up or listing names may read the models' folders."""

    def __init__(self, default: LocalModel, pool: Pool, loader: "ModelLoader | None") -> None:
        """Without a loader, every name means `default`, which is never unloaded."""
        self.default = default
        self.pool = pool
        self._loader = loader

    @classmethod
    def of(cls, loaded: Loaded) -> Self:
        """Serves this one model, which the caller closes, by itself or through `pool`."""
        model, pool = describe(loaded, Path()), Pool(status_of(loaded).budget_bytes)
        pool.adopt(model, loaded)
        return cls(model, pool, None)

    def find(self, name: str) -> LocalModel | None:
        """The local model of that name. No path is opened, and nothing is downloaded."""
        if name.removesuffix(":latest") in (self.default.name, *self.default.aliases):
            return self.default
        found = self._loader.catalogue.find(name) if self._loader and name else None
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
            remedy = "get one with `ds4 pull`" if self._loader else "this server has one model"
        raise RequestError(f"this route needs {_KINDS[kind]}; {remedy}", "model")

    def acquire(self, model: LocalModel, keep_seconds: float | None = None) -> Lease:
        """Never blocks. The model is loaded if need be, and the lease says when it is ready."""
        return self.pool.acquire(model, keep_seconds if self._loader else None)

    def expire(self, model: LocalModel) -> None:
        """Unloads the model as soon as it is idle."""
        if self._loader:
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

    def remove(self, model: LocalModel) -> None:
        """Deletes its files and unloads it. Raises RequestError if it is the default or in use."""
        if model == self.default:
            raise RequestError(f"{model.name} is this server's default model", "model")
        if (slot := self.pool.slots().get(model.name)) and (
            slot.leases or self.pool.is_awaited(slot)
        ):
            raise RequestError(f"{model.name} is in use; try again when it is idle", "model")
        self.loader.remove(model)
        self.expire(model)

    def status(self) -> Status:
        """Of all the loaded models together."""
        return self.pool.status()

    @property
    def loader(self) -> "ModelLoader":
        """Raises RequestError if this server has one model only."""
        if self._loader is None:
            raise RequestError("this server serves one model only")
        return self._loader

    def _models(self) -> list[LocalModel]:
        others = self._loader.catalogue.models() if self._loader else []
        return [self.default, *(model for model in others if not self._is_default(model))]

    def _is_default(self, model: LocalModel) -> bool:
        default = self.default
        return model.name == default.name or model.path.resolve() == default.path.resolve()


def describe(loaded: Loaded, path: Path) -> LocalModel:
    info = loaded.info
    return LocalModel(
        name=info.name,
        path=path,
        kind="chat" if isinstance(info, ModelInfo) else info.kind,
        weight_bytes=info.weight_bytes,
        modified=info.created,
        architecture=info.architecture,
        context=info.context,
        quantization=info.quantization,
        parameters=info.parameters,
        aliases=info.aliases if isinstance(info, ModelInfo) else (),
    )
