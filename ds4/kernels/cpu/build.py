"""Compiles the kernels into the cache folder, once for each set of sources and libraries."""

import fcntl
import hashlib
import importlib.util
import logging
import os
import shlex
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from types import ModuleType

import mlx.core as mx

from ds4.kernels.cpu.machine import InstructionSet, usable_cores
from ds4.paths import cache_folder

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "src"

_FLAGS = (
    "-std=c++20",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    # The compiler might fuse a multiply and an add in only some copies of a loop. A row's result
    # would then depend on its batch.
    "-ffp-contract=off",
    "-DNDEBUG",
    # MLX's nanobind domain lets the bindings take and return its arrays.
    "-DNB_DOMAIN=mlx",
)


class BuildError(Exception):
    """The kernels cannot be used. The message says why."""


def load_kernels(isa: InstructionSet) -> ModuleType:
    try:
        library = library_path(isa)
        if library.exists():
            try:
                return _import(library)
            except ImportError as error:
                log.warning("Compiling the CPU kernels again: %s", error)
                library.unlink(missing_ok=True)
        _build_once(library, isa)
        return _import(library)
    except (OSError, ImportError) as error:
        raise BuildError(str(error)) from error


def library_path(isa: InstructionSet) -> Path:
    versions = (*map(metadata.version, ("mlx", "nanobind")), sysconfig.get_config_var("SOABI"))
    digest = hashlib.sha256(repr((versions, _FLAGS, isa.features)).encode())
    for source in sorted([*SOURCES.glob("*/*.cpp"), *SOURCES.glob("*/*.h")]):
        digest.update(source.name.encode() + b"\0" + source.read_bytes())
    return cache_folder() / "kernels" / f"cpu-{isa.name}-{digest.hexdigest()[:16]}.so"


def _import(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("ds4_cpu_kernels", library)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build_once(library: Path, isa: InstructionSet) -> None:
    compiler, includes = _compiler(), _include_folders()
    library.parent.mkdir(parents=True, exist_ok=True)
    with (library.parent / "cpu.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return
        log.info("Compiling the CPU kernels for %s. This happens once.", isa.label)
        # Every build works in the same folder, so it removes what a killed build left behind.
        work = library.parent / "cpu.building"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        try:
            _build(compiler, includes, isa, work).replace(library)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _build(compiler: list[str], includes: list[Path], isa: InstructionSet, work: Path) -> Path:
    flags = [*_FLAGS, *(f"-I{path}" for path in includes)]

    # A folder is one unit, because parsing the headers takes longer than compiling the code.
    units = {
        "kernels": (sorted(SOURCES.glob("kernels/*.cpp")), ["-O3", *isa.compiler_flags]),
        "bindings": (sorted(SOURCES.glob("bindings/*.cpp")), ["-O1"]),
        "nanobind": ([_package("nanobind") / "src" / "nb_combined.cpp"], ["-O1"]),
    }

    def compile_unit(name: str) -> str:
        sources, own_flags = units[name]
        parts = [word for source in sources for word in ("-include", str(source))]
        target = str(work / f"{name}.o")
        _run([*compiler, *flags, *own_flags, *parts, "-xc++", "-c", os.devnull, "-o", target])
        return target

    with ThreadPoolExecutor(usable_cores()) as compilers:
        objects = list(compilers.map(compile_unit, units))
    # No search path is recorded: the library uses the libmlx that its process has loaded.
    libraries = [f"-L{_mlx_folder() / 'lib'}", "-lmlx", "-pthread"]
    built = work / "kernels.so"
    _run([*compiler, "-shared", "-s", *objects, *libraries, "-o", str(built)])
    with built.open("rb") as file:
        os.fsync(file.fileno())
    return built


def _run(command: list[str]) -> None:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        log.debug("%s\n%s", shlex.join(command), result.stderr)
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} failed: {reason}")


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").split():
        if not shutil.which(chosen[0]):
            raise BuildError(f"CXX names {chosen[0]}, which was not found")
        return chosen
    for name in ("g++", "clang++", "c++"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C++ compiler was found (install g++)")


def _include_folders() -> list[Path]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise BuildError(f"Python's headers are not in {python} (install python3-dev)")
    nanobind = _package("nanobind")
    robin_map = nanobind / "ext" / "robin_map" / "include"
    return [python, _mlx_folder() / "include", nanobind / "include", robin_map]


def _mlx_folder() -> Path:
    return Path(str(mx.__file__)).parent


def _package(name: str) -> Path:
    return Path(str(metadata.distribution(name).locate_file(name)))
