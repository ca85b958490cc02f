"""What ds4, ds4-server and ds4-bench have in common: quick answers and tidy endings."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
from huggingface_hub import constants

from ds4.kernels.cpu.machine import instruction_sets
from tests.support.hub import Hub

MODULES = {"ds4": "ds4.cli.main", "ds4-server": "ds4.cli.serve", "ds4-bench": "ds4.bench.cli"}
LOADING = {"ds4": ["-p", "Hi"], "ds4-server": ["--port", "0"], "ds4-bench": ["--ctx-max", "64"]}
NAME = "owner/tiny"
PATIENCE = 60


def command(program, *flags):
    script = f"import sys; from {MODULES[program]} import main; sys.exit(main())"
    return [sys.executable, "-c", script, *map(str, flags)]


def error_lines(program, *flags, **environment):
    environment = os.environ | environment
    # A user's shell lacks this, which importing mlx-lm has set here.
    environment.pop("TRANSFORMERS_NO_ADVISORY_WARNINGS", None)
    result = subprocess.run(
        command(program, *flags), env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr.splitlines()


@pytest.fixture
def hub(model_copy):
    with Hub(NAME, model_copy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("flag", ["--help", "--version"])
@pytest.mark.parametrize("program", MODULES)
def test_help_and_version_import_no_model_library(program, flag):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run(
        command(program, flag), env=environment, capture_output=True, text=True, check=True
    )
    assert re.match(f"usage: {program} " if flag == "--help" else r"ds4 \d+\.\d+", result.stdout)
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert "ds4" in imported
    assert not imported & {"mlx", "mlx_lm", "transformers"}


@pytest.mark.parametrize("program", ["ds4", "ds4-server"])
def test_the_manual_has_every_flag(program, capsys):
    with pytest.raises(SystemExit):
        import_module(MODULES[program]).main(["--help"])
    flags = set(re.findall(r"^  (?:-\w(?: \w+)?, )?(--[\w-]+)", capsys.readouterr().out, re.M))
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    assert "--ctx" in flags
    named = {flag for flag in flags if not flag.startswith("--spec-ngram-")}
    assert named <= set(re.findall(r"--[\w-]+", manual))


def test_a_taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (line,) = error_lines("ds4-server", "--port", port)
    assert line == f"ds4-server: cannot listen on 127.0.0.1 port {port}: Address already in use"


def test_a_benchmark_whose_server_has_no_model(tmp_path):
    flags = ("-m", "owner/typo", "--out", tmp_path)
    progress, line = error_lines("ds4-bench", *flags, HF_HUB_OFFLINE="1")
    assert "starting ds4-server" in progress
    assert "owner/typo is not a folder" in line


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("typo", "check the spelling"), ("offline", "HF_HUB_OFFLINE"), ("down", "check the network")],
)
@pytest.mark.parametrize("program", MODULES)
def test_a_model_that_cannot_be_had(program, trouble, cause, hub, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(sys, "stdin", None)
    if trouble == "down":
        hub.shutdown()
        hub.server_close()
    with pytest.raises(SystemExit) as caught:
        sys.exit(import_module(MODULES[program]).main(["-m", "owner/typo", *LOADING[program]]))
    printed, status = capfd.readouterr(), caught.value.code
    (line,) = (printed.err + ("" if status == 1 else status)).splitlines()
    assert line.startswith(f"{program}: ")
    assert cause in line
    assert not printed.out


def interrupt(program, model, stuck, **environment):
    """Presses Ctrl-C once `stuck()` says that work has begun which will never end."""
    with subprocess.Popen(
        command(program, "-m", model, *LOADING[program]),
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            while not stuck():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 130
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert "Traceback" not in process.stderr.read()


@pytest.mark.parametrize("program", ["ds4", "ds4-bench"])
def test_ctrl_c_does_not_wait_for_a_download(program, hub, tmp_path):
    began, over = threading.Event(), threading.Event()

    class Stalling(list):
        def append(self, name):
            if name == "model.safetensors":
                began.set()
                over.wait()

    hub.downloads = Stalling()
    hub.handle_error = lambda *_: None  # Its client will have gone.
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DOWNLOAD_TIMEOUT": str(10 * PATIENCE),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    try:
        interrupt(program, NAME, began.is_set, **environment)
    finally:
        over.set()


@pytest.mark.skipif(
    sys.platform != "linux" or not instruction_sets(), reason="needs the CPU kernels' compile step"
)
def test_ctrl_c_does_not_wait_for_loading(tiny_model, tmp_path):
    compiler, began = tmp_path / "compiler", tmp_path / "began"
    compiler.write_text(f"#!/bin/sh\ntouch '{began}'\nsleep {10 * PATIENCE}\n")
    compiler.chmod(0o700)
    environment = {"CXX": str(compiler), "DS4_CACHE_DIR": str(tmp_path)}
    interrupt("ds4-server", tiny_model().path, began.exists, **environment)


@pytest.mark.parametrize("line", ["--bits 4", "-p Hi --bits 4", "cache --bits 4 ls"])
def test_an_unknown_flag_is_blamed_and_not_its_value(line, capsys):
    with pytest.raises(SystemExit):
        import_module(MODULES["ds4"]).main(line.split())
    assert capsys.readouterr().err.endswith("error: unrecognized arguments: --bits 4\n")
