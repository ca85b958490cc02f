"""A closed terminal, a low file limit, a full disk and a log that nobody reads."""

import io
import json
import logging
import os
import re
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import pexpect
import pytest

from ds4.cli import log
from ds4.file_limit import lenient_file_limit
from ds4.interrupts import always_closing
from ds4.service.request_log import _Trace
from tests.support.script import Script

PATIENCE = 120
PROMPT = "x" * 600


def command(module, *flags):
    """Under `ulimit -n 1024`."""
    script = 'ulimit -n 1024 && exec "$@"'
    return ["sh", "-c", script, "sh", sys.executable, "-m", module, *map(str, flags)]


def fill(pipe):
    """Through another opening of the pipe, since the writer's own must stay blocking."""
    descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while os.write(descriptor, b"."):
            pass
    os.close(descriptor)


@contextmanager
def named_pipe(path):
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    with os.fdopen(descriptor) as reader, path.open("w") as writer:
        os.set_blocking(descriptor, True)
        yield reader, writer


def saved(folder):
    return list(folder.rglob("*.safetensors"))


def test_a_server_with_nowhere_to_write_still_answers_and_saves_on_sighup(tiny_model, tmp_path):
    trace = "/dev/full" if Path("/dev/full").exists() else os.devnull
    flags = ["-m", tiny_model(script=Script(endless=True)).path, "--kernels", "off", "--port", 0]
    flags += ["--kv-disk-dir", tmp_path / "disk", "--trace", trace]
    with (
        named_pipe(tmp_path / "log") as (reader, writer),
        subprocess.Popen(command("ds4.cli.serve", *flags), stderr=writer) as process,
    ):
        try:
            writer.close()
            url = next(found[0] for line in reader if (found := re.search("http://.*", line)))
            fill(tmp_path / "log")
            with httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http:
                for _ in range(3):
                    short = {"prompt": "Hi", "max_tokens": 1}
                    assert http.post("/v1/completions", json=short).status_code == 200
                endless = {"prompt": PROMPT, "stream": True}
                with http.stream("POST", "/v1/completions", json=endless) as reply:
                    lines = reply.iter_lines()
                    next(line for line in lines if "Ahoy" in line)
                    process.send_signal(signal.SIGHUP)
                    assert "shutting down" in "".join(lines)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
    assert saved(tmp_path / "disk")


def test_a_chat_saves_when_its_terminal_closes_in_a_reply(tiny_model, tmp_path):
    flags = ["-m", tiny_model(script=Script(endless=True)).path, "--kernels", "off"]
    program, *arguments = command("ds4.cli.main", *flags, "--kv-disk-dir", tmp_path)
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with pexpect.spawn(program, arguments, env=environment, timeout=PATIENCE) as terminal:
        terminal.expect("ds4>")
        terminal.send(f"{PROMPT}\r")
        terminal.expect("Ahoy")
        assert not saved(tmp_path)
        terminal.ptyproc.fileobj.close()
        terminal.wait()
    assert terminal.signalstatus == signal.SIGHUP
    assert saved(tmp_path)


def test_a_signal_does_not_cut_saving_short():
    done = []
    with always_closing(lambda: done.append(signal.raise_signal(signal.SIGHUP))):
        pass
    assert done == [None]


def test_the_python_api_starts_under_a_low_file_limit(tiny_model):
    program = (
        "import resource, sys, ds4\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))\n"
        "ds4.load(sys.argv[1])\n"
        "assert resource.getrlimit(resource.RLIMIT_NOFILE) == (1024, 1024)"
    )
    subprocess.run([sys.executable, "-c", program, tiny_model().path], check=True)


def test_the_file_limit_is_never_lowered():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with lenient_file_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == before


def test_dropped_log_lines_are_counted_once_the_log_is_read_again(tmp_path, monkeypatch):
    with named_pipe(tmp_path / "log") as (reader, writer):
        monkeypatch.setattr(log, "_STDERR", writer.fileno())
        handler = log._DroppingHandler()
        fill(tmp_path / "log")
        for _ in range(3):
            handler.emit(logging.makeLogRecord({"msg": "lost"}))
        os.read(reader.fileno(), 1 << 20)
        handler.emit(logging.makeLogRecord({"msg": "kept"}))
        writer.close()
        assert reader.read() == "\n3 lines of the log were dropped, as nothing read it\nkept\n"


class SmallDisk(io.FileIO):
    def write(self, data):
        if (free := 30 - os.fstat(self.fileno()).st_size) <= 0:
            raise OSError(28, "No space left on device")
        return super().write(data[:free])


@pytest.mark.parametrize("failures", [1, 3])
def test_a_full_disk_leaves_whole_trace_lines_and_one_warning(tmp_path, caplog, failures):
    path = tmp_path / "trace"
    trace = _Trace(path)
    trace.close()
    trace._file = SmallDisk(path, "a")
    for record in ({"n": 1}, *[{"prompt": PROMPT}] * failures, {"n": 2}):
        trace.append(record)
    trace.close()
    assert list(map(json.loads, path.read_text().splitlines())) == [{"n": 1}, {"n": 2}]
    assert caplog.messages == [f"Cannot write the trace to {path}: No space left on device"]
