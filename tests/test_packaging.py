import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SOURCES = {"ds4": "ds4", "server": "ds4/server", "metal": "ds4/metal"}


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv to build")
def test_the_wheel_has_every_source_file_under_one_package(tmp_path):
    tree, expected = tmp_path / "tree", set()
    for folder, installed in SOURCES.items():
        ignored = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(ROOT / folder, tree / folder, symlinks=True, ignore=ignored)
        files = (path for path in (tree / folder).rglob("*") if path.is_file())
        expected |= {f"{installed}/{path.relative_to(tree / folder)}" for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)

    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, tree], check=True)

    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if ".dist-info/" not in name} == expected
