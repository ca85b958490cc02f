"""Fixtures for every test. `tests/support/tiny.py` explains the tiny models."""

import logging
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

# Before numpy loads. Its threads spin while they wait, which takes minutes on a busy machine.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Recent Apple GPUs would multiply float32 with fewer bits than the tests' tolerances assume.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# No test lists the models or reads the settings of whoever runs it.
os.environ["DS4_SHARED_MODELS"] = ""
os.environ["DS4_CONFIG"] = os.devnull

pytest.register_assert_rewrite("tests.support")
pytest_plugins = [
    "tests.support.pace",
    "tests.support.engine_fixtures",
    "tests.support.pictures",
    "tests.support.vision",
]

_SCRATCH = pytest.StashKey[str]()


def pytest_configure(config):
    # A script's background jobs ignore Ctrl-C, and would hand that down to the commands under test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The same goes for SIGHUP under nohup.
    scratch = tempfile.TemporaryDirectory(prefix="ds4-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(scratch.cleanup)
    config.stash[_SCRATCH] = scratch.name
    _use_new_cache_folder(config)
    _speed_up_mlxs_compiler(config)


def _speed_up_mlxs_compiler(config):
    from tests.support.mlx_headers import use_precompiled_header

    use_precompiled_header(_lasting_folder(config))


def pytest_report_header():
    from tests.support.templates import VENDOR_TEMPLATES

    return f"chat templates: {VENDOR_TEMPLATES if VENDOR_TEMPLATES.is_dir() else 'only our own'}"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # A hook, because an autouse fixture would run after the module's and the session's.
    _use_new_cache_folder(item.config)
    os.environ.pop("DS4_API_KEY", None)
    # The commands set it, and tests call them in this process.
    logging.getLogger("ds4").setLevel(logging.NOTSET)


def _use_new_cache_folder(config):
    """No test finds another's checkpoints, but all share the kernels. Children inherit it."""
    folder = Path(tempfile.mkdtemp(dir=config.stash[_SCRATCH]))
    for name in ("kernels", "metal"):
        shared = _lasting_folder(config) / "ds4" / name
        shared.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(shared)
    os.environ["DS4_CACHE_DIR"] = str(folder)


@pytest.fixture(autouse=True)
def _restore_memory_limit():
    """On Metal an engine gives MLX its budget for the whole process, and some tests' are tiny."""
    import mlx.core as mx

    limit = mx.set_memory_limit(1 << 40)
    mx.set_memory_limit(limit)
    yield
    mx.set_memory_limit(limit)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`build_model` without its first argument. Equal arguments share a folder: only read it."""
    from tests.support.tiny import build_model

    built = {}

    def build(architecture="qwen3", **options):
        key = repr((architecture, sorted(options.items())))
        if key not in built:
            folder = tmp_path_factory.mktemp("model") / f"tiny-{architecture}"
            built[key] = build_model(folder, architecture, **options)
        return built[key]

    return build


@pytest.fixture
def model_copy(tiny_model, tmp_path) -> Path:
    """The default tiny model's folder, in a copy that the test may change."""
    return shutil.copytree(tiny_model().path, tmp_path / "my-model")


@pytest.fixture(scope="session")
def smollm2() -> Path:
    """The folder of SmolLM2-135M-Instruct, in bfloat16."""
    from tests.support.trained import SMOLLM2, download

    return download(SMOLLM2)


@pytest.fixture(scope="session")
def smollm2_4bit(smollm2, pytestconfig) -> Path:
    """SmolLM2 as `mlx_lm.convert -q` writes it. It is kept between runs."""
    from tests.support.trained import quantized

    parent = _lasting_folder(pytestconfig) / smollm2.name
    return quantized(smollm2, parent / "SmolLM2-135M-Instruct-4bit", bits=4)


@pytest.fixture(scope="session")
def smollm3_8bit(pytestconfig) -> Path:
    """SmolLM3-3B, which thinks and calls tools. Only for tests with the `trained` marker."""
    from tests.support.trained import SMOLLM3, download, quantized

    original = download(SMOLLM3)
    parent = _lasting_folder(pytestconfig) / original.name
    return quantized(original, parent / "SmolLM3-3B-8bit", bits=8)


def _lasting_folder(config) -> Path:
    return config.rootpath / ".pytest_cache" / "d"
