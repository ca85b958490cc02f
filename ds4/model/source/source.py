"""A model's files, read once."""

import json
import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ds4.errors import ModelError
from ds4.model.source.config import context_length, read_json, read_text

log = logging.getLogger(__name__)

JSON_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
)


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    name: str
    """The hub name, or the last part of the folder's path."""
    path: Path
    trusted: bool
    """Whether Python code that comes with this model may run."""
    files: Mapping[str, dict[str, Any]]
    """The content of each of `JSON_FILES`. That of an absent file is empty."""
    weight_files: tuple[Path, ...] = ()

    @classmethod
    def read(cls, path: Path, trusted: bool = False) -> Self:
        """Reads the folder's small JSON files, and does not look for weights."""
        files = {name: _read_if_there(path / name) for name in JSON_FILES}
        return cls(name=path.name, path=path, trusted=trusted, files=files)

    @property
    def config(self) -> dict[str, Any]:
        return self.files["config.json"]

    @property
    def generation(self) -> dict[str, Any]:
        return self.files["generation_config.json"]

    @property
    def context(self) -> int | None:
        """The model's own limit in tokens, if its config states one."""
        return context_length(self.config)

    @contextmanager
    def clean_folder(self, texts: Collection[str] = ()) -> Iterator[Path]:
        """A temporary folder for mlx-lm and transformers, which read only plain UTF-8 from disk.

        It has clean copies of the JSON files and of `texts`, and links to the rest. Of the
        weights it has only `weight_files`, because mlx-lm reads every model*.safetensors.
        """
        with tempfile.TemporaryDirectory(prefix="ds4-") as scratch:
            # transformers files a model's own code under the name of its folder.
            folder = Path(scratch, self.path.name)
            folder.mkdir(exist_ok=True)
            for number, file in enumerate(self.weight_files):
                (folder / f"model-{number}.safetensors").symlink_to(file)
            for entry in self.path.iterdir():
                if entry.name in self.files:
                    (folder / entry.name).write_text(json.dumps(self.files[entry.name]))
                elif entry.name in texts:
                    (folder / entry.name).write_text(read_text(entry), encoding="utf-8")
                elif entry.suffix != ".safetensors":
                    (folder / entry.name).symlink_to(entry)
            yield folder


def _read_if_there(path: Path) -> dict[str, Any]:
    try:
        return read_json(path) if path.exists() else {}
    except ModelError as error:
        if path.name != "generation_config.json":
            raise
        log.warning("Ignoring the model's generation defaults: %s", error)
        return {}
