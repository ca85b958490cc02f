"""Which files hold a model's weights, and whether they are whole."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ds4.errors import ModelError, os_errors
from ds4.model.source.config import read_json

INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<total>\d+)\.safetensors")
_LFS_POINTER = b"version https://git-lfs"


def find_weight_files(folder: Path) -> tuple[Path, ...]:
    with os_errors("read", folder, ModelError):
        names = [path.name for path in folder.iterdir() if path.is_file()]
    files = tuple(folder / name for name in choose_weight_files(names, folder, str(folder)))
    for file in files:
        check_whole(file)
    return files


def choose_weight_files(names: Collection[str], folder: Path, source: str) -> list[str]:
    """Pick one revision's weights from the files of `source`, whose index is in `folder`."""
    indexed = _indexed_files(folder / INDEX)
    missing = sorted(indexed.difference(names))
    if indexed and not missing:
        return sorted(indexed)
    # An index that names none of the files is stale: converters often copy the original's.
    if len(missing) < len(indexed):
        raise ModelError(
            f"{source}/{missing[0]} is missing; download it again, "
            f"or delete {INDEX} if that is out of date"
        )

    revisions = _revisions(names)
    whole = [files for files in revisions if not _missing_shard(files)]
    if len(whole) == 1:
        return whole[0]
    if whole:
        raise ModelError(
            f"{source} holds more than one set of weights ({whole[0][0]} and {whole[1][0]}); "
            "delete the older"
        )
    if revisions or missing:
        absent = _missing_shard(revisions[0]) if revisions else missing[0]
        raise ModelError(f"{source}/{absent} is missing; download it again")
    raise _no_weights(names, source)


def gguf_error(source: str) -> ModelError:
    return ModelError(
        f"{source} is in GGUF format, which ds4 does not read; use the model's MLX or "
        "safetensors version (mlx-community on the Hugging Face hub has most)"
    )


def _indexed_files(index: Path) -> set[str]:
    """Empty if the index is absent or broken. The shards' own names then decide."""
    try:
        weight_map = read_json(index).get("weight_map")
    except ModelError:
        return set()
    files = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    # As in mlx-lm, files beside the model's own shards, such as a vision tower, are left out.
    return {file for file in files if file.startswith("model")} or files


def _revisions(names: Collection[str]) -> list[list[str]]:
    """The weight files, grouped by the number of shards that their names announce."""
    tensors = sorted(name for name in names if name.endswith(".safetensors") and "/" not in name)
    # Early MLX conversions are named weights.00.safetensors.
    for prefix in ("model", "weights"):
        groups = defaultdict(list)
        for name in tensors:
            if name.startswith(prefix):
                shard = _SHARD.fullmatch(name)
                groups[shard and (shard["stem"], shard["total"])].append(name)
        if groups:
            return list(groups.values())
    return []


def _missing_shard(files: list[str]) -> str | None:
    shards = [shard for name in files if (shard := _SHARD.fullmatch(name))]
    if not shards:
        return None
    numbers = {int(shard["number"]) for shard in shards}
    stem, digits, total = shards[0].groups()
    first = 0 if 0 in numbers else 1
    for number in range(first, first + int(total)):
        if number not in numbers:
            return f"{stem}-{number:0{len(digits)}}-of-{total}.safetensors"
    return None


def _no_weights(names: Collection[str], source: str) -> ModelError:
    visible = sorted(name for name in names if not name.startswith("."))
    if "adapter_config.json" in visible:
        return ModelError(
            f"{source} holds an adapter (adapter_config.json), not a whole model; "
            "name its base model, and give this with --adapter"
        )
    for name in visible:
        if name.lower().endswith(".gguf"):
            return gguf_error(f"{source}/{name}")
    for name in visible:
        if name.endswith((".bin", ".pt", ".pth")) and name != "training_args.bin":
            return ModelError(
                f"{source} has only PyTorch weights ({name}); "
                "use a version with safetensors files, or convert it to that format"
            )
    return ModelError(
        f"{source} has no model*.safetensors file; name the folder or repository that holds them"
    )


def check_whole(file: Path) -> None:
    try:
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(f"{file} is only a Git LFS pointer; run `git lfs pull` there")
        # Opening reads the header alone, and compares it with the file's length.
        with safe_open(file, framework="numpy"):
            pass
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror or error}") from error
    except SafetensorError as error:
        # In the hub cache, deleting the link would bring back the same damaged blob.
        culprit = file.resolve() if file.is_symlink() else "it"
        raise ModelError(
            f"{file} is cut off or damaged; delete {culprit} and download it again"
        ) from error
