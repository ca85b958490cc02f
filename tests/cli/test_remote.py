"""`ds4` and `ds4 ps` beside a running server."""

import io
import json
import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from ds4.chat.output.loops import LoopDetector
from ds4.cli.chat.remote import find_remote
from ds4.cli.chat.screen import Screen
from ds4.cli.chat.session import Session
from ds4.cli.main import main
from ds4.paths import cache_folder
from ds4.server import address
from ds4.server.address import ServerError, announced, running_servers
from ds4.service.requests import Generation
from ds4.service.startup import start
from ds4.settings import Settings
from tests.server.deployment import wait_until
from tests.support.flags import configured
from tests.support.script import Script
from tests.support.serving import serving

ANSWER = Script().answer_text


@pytest.fixture(scope="module")
def service(tiny_model):
    with closing(start(Settings(model=str(tiny_model().path), kernels="off", context=200))) as it:
        yield it


@contextmanager
def running(service, **options):
    with serving(service, **options) as url:
        place = ("127.0.0.1", int(url.rpartition(":")[2]))
        with announced(SimpleNamespace(getsockname=lambda: place)):
            yield url


def test_a_prompt_is_answered_by_the_server(service, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    monkeypatch.setattr("ds4.service.startup.start", None)
    with running(service) as url:
        main(["-p", "list"])
        printed = capsys.readouterr()
        assert (printed.out, "Hmmm" in printed.err) == (f"{ANSWER}\n", True)
        main(["-p", "Hi", "--nothink", "-n", "1", "-m", "TINY-qwen3"])
        printed = capsys.readouterr()
        assert printed.out == f"{Script().answer[0]}\n"
        assert "cut short by --tokens 1" in printed.err
        main(["ps"])
        row = capsys.readouterr().out.splitlines()[1].split()
        assert [row[0], *row[3:]] == ["tiny-qwen3", "200", "never", url, str(os.getpid())]
    main(["ps"])
    assert capsys.readouterr().out == "No server is running.\n"


def test_warming_and_answer_now_go_through_the_server(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    folder = tiny_model(script=Script(thinking="endless")).path
    with closing(start(Settings(model=str(folder), kernels="off"))) as own, running(own):
        # Otherwise the endless thought could be closed as a loop, and not by the key.
        monkeypatch.setattr(LoopDetector, "push", lambda *_: None)
        session = Session(find_remote(configured()), Screen(), (), Generation(), lambda: True)
        session.warm("A long paste. " * 8)
        wait_until(lambda: own.status().checkpoints)
        warmed = own.status().forwarded_tokens
        session.run(["A long paste. " * 8])
    printed = capsys.readouterr()
    assert printed.out == f"{ANSWER}\n"
    assert f"{warmed} prompt tokens ({warmed - 1} cached)" in printed.err


def test_flags_that_a_request_cannot_carry_load_a_copy(service, tiny_model):
    with running(service):
        assert find_remote(configured("--temp", 0, "--seed", 1, "--system", "x"))
        for flags in (["--local"], ["-c", 99], ["-m", "other"], ["-m", tiny_model().path]):
            assert find_remote(configured(*flags)) is None


def test_the_key(service, monkeypatch):
    with running(service, key="secret"):
        with pytest.raises(ServerError, match="set DS4_API_KEY"):
            find_remote(configured())
        monkeypatch.setenv("DS4_API_KEY", "secret")
        assert find_remote(configured()).name == "tiny-qwen3"


def test_a_chat_outlives_errors_and_its_server(service, capsys):
    def lines():
        yield from ("one", "long " * 300, "/model nonesuch", "two")
        server.__exit__(None, None, None)
        yield "three"

    server = running(service)
    server.__enter__()
    Session(find_remote(configured()), Screen(), (), Generation()).run(lines())
    printed = capsys.readouterr()
    assert printed.out == f"{ANSWER}\n" * 2
    for said in ("The context is full", "no chat model named nonesuch", "does not answer"):
        assert said in printed.err


@pytest.mark.parametrize("change", ["pid", "started", "version", "damage"])
def test_a_file_that_is_not_the_listeners_own_is_ignored(change):
    with (
        socket.create_server(("127.0.0.1", 0)) as stranger,
        announced(stranger),
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other,
    ):
        assert len(running_servers("key")) == 1
        (file,) = (cache_folder() / "servers").iterdir()
        started = pytest.approx(address._start_time(psutil.Process()))
        place = {"host": "127.0.0.1", "port": stranger.getsockname()[1]}
        record = {"version": 1, "pid": os.getpid(), "started": started, **place}
        assert json.loads(file.read_text()) == record
        changes = {
            "pid": {"pid": other.pid, "started": address._start_time(psutil.Process(other.pid))},
            "started": {"started": -5},
            "version": {"version": 2},
            "damage": {"pid": "x"},
        }
        file.write_text(json.dumps(json.loads(file.read_text()) | changes[change]))
        assert find_remote(configured()) is None
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


def test_nothing_is_sent_until_the_server_holds_the_connection(monkeypatch):
    monkeypatch.setattr(address, "_PATIENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener, announced(listener):
        with pytest.raises(ServerError, match="does not answer"):
            running_servers("key")[0].get("/v1/models")
        with listener.accept()[0] as connection:
            assert connection.recv(100) == b""
