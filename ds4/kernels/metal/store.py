"""Remembers verdicts, in one file for each chip, OS, MLX version and version of the kernels."""

import fcntl
import hashlib
import json
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
from pydantic import TypeAdapter

from ds4.errors import Ds4Error
from ds4.kernels.verdict import Verdict
from ds4.metal.library import source_hash
from ds4.paths import cache_folder

FORMAT = 1


class VerdictStore:
    def __init__(self, folder: Path, machine: Mapping[str, str]) -> None:
        self._header = {"format": FORMAT, "machine": dict(machine)}
        digest = hashlib.sha256(json.dumps(self._header, sort_keys=True).encode()).hexdigest()
        self.path = folder / f"verdicts-{digest[:16]}.json"

    @staticmethod
    def for_this_machine() -> "VerdictStore":
        machine = {
            "chip": str(mx.device_info().get("device_name", platform.machine())),
            "os": f"{platform.platform()} {platform.version()}",
            "mlx": version("mlx"),
            "mlx-lm": version("mlx-lm"),
            "sources": source_hash(),
        }
        return VerdictStore(cache_folder() / "metal", machine)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps out other processes, which would read a running check as a crash, and slow it."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with (self.path.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def read(self) -> dict[tuple[str, str], Verdict]:
        """By kernel and shape. A file that cannot be understood counts as empty."""
        try:
            stored = json.loads(self.path.read_bytes())
            if any(stored[key] != value for key, value in self._header.items()):
                return {}
            verdicts = TypeAdapter(list[Verdict]).validate_python(stored["verdicts"])
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return {}
        return {(verdict.kernel, verdict.shape): verdict for verdict in verdicts}

    def write(self, verdicts: Mapping[tuple[str, str], Verdict]) -> None:
        stored = {**self._header, "verdicts": [asdict(verdict) for verdict in verdicts.values()]}
        partial = self.path.with_suffix(".tmp")
        partial.write_text(json.dumps(stored, indent=1))
        partial.replace(self.path)

    def forget(self) -> None:
        try:
            with self.locked():
                self.path.unlink(missing_ok=True)
        except OSError as error:
            raise Ds4Error(f"cannot forget the kernels' verdicts: {error}") from error
