"""A real server on a free loopback port."""

import threading
from contextlib import contextmanager

from ds4.server.gateway import KEEP_ALIVE_SECONDS, Gateway
from ds4.server.http.access import Access
from ds4.server.listening import listen, url_of
from ds4.server.run import Server
from ds4.service.models.registry import Registry


@contextmanager
def serving(service, *, keep_alive=KEEP_ALIVE_SECONDS, key=None, origins=(), manages=False, port=0):
    """Serve a Service or a Registry, which the caller closes. Yields the URL, without /v1."""
    models = service if isinstance(service, Registry) else Registry.of(service)
    server = Server(Gateway(models, keep_alive), Access(key, frozenset(origins), manages), drain=0)
    with listen("127.0.0.1", port) as sock:
        url = url_of(sock)
        thread = threading.Thread(target=server.run, args=([sock],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            thread.join(0.005)
        assert server.started, "the server did not start"
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
