import re
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from ds4.errors import Ds4Error
from ds4.server.run import listen
from tests.server.deployment import parse_frames
from tests.support.script import Script

PROGRAM = """
import logging, sys
from ds4.server.run import listen, serve
assert not any(name.startswith("mlx") for name in sys.modules)
from ds4.service.startup import start
from ds4.settings import Settings

service = start(Settings(model=sys.argv[1], kernels="off"))
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
serve(service, listen("127.0.0.1", 0))
service.close()
print("closed")
"""


def test_a_taken_port_is_one_line():
    with listen("127.0.0.1", 0) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(Ds4Error, match=rf"^cannot listen on 127.0.0.1 port {port}: .* in use$"):
            listen("127.0.0.1", port)


@pytest.mark.parametrize(
    ("host", "port", "cause"), [("a..b", 0, "'a..b'"), ("127.0.0.1", 70000, "port 70000")]
)
def test_a_bad_address_is_named(host, port, cause):
    with pytest.raises(Ds4Error, match=f"^cannot listen on {cause}: "):
        listen(host, port)


def test_the_socket_lets_asyncio_turn_off_nagles_delay():
    with listen("localhost", 0) as sock:
        assert (sock.family, sock.proto) == (socket.AF_INET, socket.IPPROTO_TCP)


@pytest.mark.parametrize(("number", "busy"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_ends_open_streams_and_returns(tiny_model, number, busy):
    command = [sys.executable, "-uc", PROGRAM, tiny_model(script=Script(endless=True)).path]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **output) as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search("http.*", line)))
            body = {"prompt": "Hello", "stream": True, "max_tokens": None if busy else 1}
            with httpx2.stream(
                "POST", f"{url}/v1/completions", json=body, trust_env=False
            ) as reply:
                process.send_signal(number)
                last = parse_frames(reply.read().decode())[-1]
            log, _ = process.communicate()
        finally:
            process.kill()
    if busy:
        assert last["error"]["message"] == "the server is shutting down"
    else:
        assert last["choices"][0]["finish_reason"] == "length"
    assert (process.returncode, log.splitlines()[-1]) == (0, "closed")
    assert "Traceback" not in log
