import re
import signal
import socket
import subprocess
import sys

import httpx2
import pytest

from ds4.errors import Ds4Error
from ds4.server.http.errors import ShutdownError
from ds4.server.listening import listen
from tests.server.deployment import parse_frames
from tests.support.script import Script

PROGRAM = """
import logging, sys
from ds4.server.http.access import Access
from ds4.server.listening import listen
from ds4.server.run import serve
assert not any(name.startswith("mlx") for name in sys.modules)
from ds4.service.models.registry import Registry
from ds4.service.startup import start
from ds4.settings import Settings

service = start(Settings(model=sys.argv[1], kernels="off"))
logging.basicConfig()
announcer = logging.getLogger("ds4.server.run")
announcer.setLevel(logging.INFO)
announcer.addHandler(logging.StreamHandler(sys.stdout))
for _ in range(2):
    serve(Registry.of(service), listen("127.0.0.1", 0), Access())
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


def test_a_signal_drains_open_streams_and_returns(tiny_model):
    def last_frame(number, max_tokens):
        url = next(match[0] for line in process.stdout if (match := re.search("http://.*", line)))
        body = {"prompt": "Hello", "stream": True, "max_tokens": max_tokens}
        with httpx2.stream(
            "POST", f"{url}/v1/completions", json=body, timeout=120, trust_env=False
        ) as reply:
            process.send_signal(number)
            return parse_frames(reply.read().decode())[-1]

    command = [sys.executable, "-uc", PROGRAM, tiny_model(script=Script(endless=True)).path]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **output) as process:
        try:
            assert last_frame(signal.SIGTERM, None)["error"]["message"] == str(ShutdownError())
            assert last_frame(signal.SIGINT, 1)["choices"][0]["finish_reason"] == "length"
            log, errors = process.communicate()
        finally:
            process.kill()
    assert (process.returncode, log.splitlines()[-1]) == (0, "closed")
    assert "Traceback" not in log + errors
