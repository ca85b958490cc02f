"""What the registry needs to know of the models on this machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from ds4.settings import Settings

Kind = Literal["chat", "embedding", "reranker"]


@dataclass(frozen=True, kw_only=True)
class LocalModel:
    name: str
    path: Path
    kind: Kind
    weight_bytes: int
    modified: float
    architecture: str
    context: int | None
    quantization: str | None
    parameters: int
    aliases: tuple[str, ...] = ()


class Catalogue(Protocol):
    def models(self) -> list[LocalModel]: ...

    def find(self, name: str) -> LocalModel | None:
        """Never reads `name` as a path, and never uses the network."""

    def settings_for(self, model: LocalModel, base: Settings) -> Settings: ...
