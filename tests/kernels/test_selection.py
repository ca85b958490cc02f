import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest

from ds4.kernels import selection
from ds4.kernels.cpu import build
from ds4.kernels.cpu.machine import AVX2, AVX512, instruction_sets, usable_cores
from ds4.kernels.cpu.ops import CpuOps
from ds4.kernels.ops import Ops
from ds4.kernels.selection import select_ops
from ds4.settings import Settings
from tests.kernels.backends import needs_avx2

SELECT = """
import mlx.core as mx
from mlx_lm.models.activations import swiglu
from ds4.kernels.selection import Settings, select_ops
print(select_ops(Settings()).name, swiglu(mx.array([30.0]), mx.array([2.0])).item())
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DS4_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


@pytest.fixture
def quick_compiler(tmp_path, monkeypatch):
    """Hands out a copy of the real build, and counts how often it links."""
    build.load_kernels(instruction_sets()[0])
    built, links = build.library_path(instruction_sets()[0]), tmp_path / "links"
    script = tmp_path / "compiler"
    script.write_text(
        f'#!/bin/sh\nfor last; do :; done\ncp "{built}" "$last"\n'
        f'if [ "$1" = -shared ]; then sleep 0.2; echo >> "{links}"; fi\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("DS4_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: len(links.read_text())


def assert_stock(caplog, reason, **settings):
    with caplog.at_level(logging.INFO):
        assert type(select_ops(Settings(**settings))) is Ops
    assert "stock MLX ops" in caplog.messages[-1]
    assert reason in caplog.messages[-1]


def select_in_new_process(**environment):
    command = [sys.executable, "-c", SELECT]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    )


@needs_avx2
def test_the_fastest_kernels_run_and_the_log_names_them(caplog):
    with caplog.at_level(logging.INFO):
        assert isinstance(select_ops(Settings(threads=3)), CpuOps)
    assert f"CPU kernels ({instruction_sets()[0].label}, 3 threads)" in caplog.text


def test_turned_off(caplog, empty_cache):
    assert_stock(caplog, "turned off", kernels="off")
    assert not empty_cache.exists()


def test_a_mac_never_compiles(monkeypatch, empty_cache):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert not isinstance(select_ops(Settings()), CpuOps)
    assert not list(empty_cache.glob("cpu*"))


@needs_avx2
class TestFallingBack:
    def test_no_avx2(self, caplog, monkeypatch):
        monkeypatch.setattr(selection, "instruction_sets", list)
        assert_stock(caplog, "AVX2")

    def test_no_compiler_and_stock_mlx_still_works(self, empty_cache, tmp_path):
        result = select_in_new_process(PATH=str(tmp_path), CXX="", TMPDIR=str(tmp_path))
        assert result.stdout == "plain ops 60.0\n"
        assert "no C++ compiler" in result.stderr

    def test_no_python_headers(self, caplog, empty_cache, monkeypatch, tmp_path):
        monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
        assert_stock(caplog, "Python's headers")

    def test_a_failed_build_leaves_nothing(self, caplog, empty_cache, monkeypatch):
        monkeypatch.setenv("CXX", "c++ --no-such-flag")
        assert_stock(caplog, "no-such-flag")
        assert [path.name for path in empty_cache.iterdir()] == ["cpu.lock"]

    def test_a_cache_folder_that_cannot_be_made(self, caplog, empty_cache):
        empty_cache.parent.touch()
        assert_stock(caplog, str(empty_cache))

    def test_kernels_that_get_another_result(self, caplog, monkeypatch):
        attend = CpuOps.attend
        monkeypatch.setattr(CpuOps, "attend", lambda *args: 1.2 * attend(*args))
        assert_stock(caplog, "attention does not match")


@needs_avx2
class TestTheCache:
    def test_starts_at_the_same_time_build_once(self, quick_compiler):
        # Each call opens the lock for itself, so threads contend for it as processes do.
        with ThreadPoolExecutor(3) as starts:
            modules = list(starts.map(build.load_kernels, instruction_sets()[:1] * 3))
        assert all(module.start_threads(1) for module in modules)
        assert quick_compiler() == 1

    def test_a_build_needs_no_compiler_later(self, quick_compiler, monkeypatch):
        select_ops(Settings())
        monkeypatch.setenv("CXX", "/no/such/compiler")
        assert isinstance(select_ops(Settings()), CpuOps)

    def test_a_damaged_build_is_replaced(self, quick_compiler):
        library = build.library_path(instruction_sets()[0])
        (library.parent / "cpu.building").mkdir(parents=True)
        library.write_bytes(b"not a library")
        assert isinstance(select_ops(Settings()), CpuOps)
        assert quick_compiler() == 1

    def test_other_sources_libraries_or_instructions_are_another_build(self, tmp_path, monkeypatch):
        paths = {build.library_path(AVX2), build.library_path(AVX512)}
        monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "src"))
        assert build.library_path(AVX2) in paths
        (build.SOURCES / "kernels" / "simd.h").write_text("// changed")
        paths.add(build.library_path(AVX2))
        monkeypatch.setattr(build.metadata, "version", lambda _: "0.0")
        assert len({*paths, build.library_path(AVX2)}) == 4


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("flags : sse2 avx fma f16c", []),
        ("Features : fp asimd", []),
        ("flags : avx2 fma f16c avx512f avx512bw avx512dq avx512vl", [AVX2]),
        ("flags : avx2 fma f16c avx512f avx512bw avx512dq avx512vl avx512_vnni", [AVX512, AVX2]),
    ],
)
def test_cpu_detection(tmp_path, cpuinfo, expected):
    (tmp_path / "cpuinfo").write_text(f"processor : 0\n{cpuinfo}\n")
    assert instruction_sets(tmp_path / "cpuinfo") == expected


def test_a_containers_quota_limits_the_threads(tmp_path):
    limit = tmp_path / "cpu.max"
    unlimited = usable_cores(limit)
    limit.write_text("max 100000\n")
    assert usable_cores(limit) == unlimited >= 1
    limit.write_text("50000 100000\n")
    assert usable_cores(limit) == 1
