"""Serves on an open port until a signal says to stop."""

import asyncio
import gc
import logging
import signal
import socket
import sys

import uvicorn

from ds4.interrupts import STOP_SIGNALS, on_signals
from ds4.server.address import announced
from ds4.server.app import create_app
from ds4.server.gateway import Gateway
from ds4.server.http.access import Access, is_loopback
from ds4.server.http.protocol import BoundedProtocol
from ds4.server.listening import url_of
from ds4.service.models.registry import Registry
from ds4.service.service import Service

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 2.0


def serve(models: Registry, sock: socket.socket, access: Access) -> None:
    """Serve until SIGINT, SIGTERM or SIGHUP, then let open responses drain, and return."""
    # Building the trie stops every other thread for most of a second, so no request may wait
    # for it. A full collection does the same while it walks all that start-up has left.
    for listing in models.resident():
        if isinstance(listing.loaded, Service):
            listing.loaded.chat_format.build_token_trie()
    gc.freeze()
    # Each time the engine or the event loop takes the GIL back from a busy worker thread, it
    # waits this long, and one step or response does so many times. The default is 5 ms.
    sys.setswitchinterval(0.001)
    server = Server(Gateway(models), access)
    # uvicorn raises the signal again once it has stopped. These handlers absorb it.
    with on_signals((signal.SIGINT, *STOP_SIGNALS), server.handle_exit), announced(sock):
        logger.info("Serving %s at %s", models.default.name, url_of(sock))
        if access.key is None and not is_loopback(sock.getsockname()[0]):
            logger.warning("Anyone who can reach this address can use the model: set --api-key")
        server.run([sock])


class Server(uvicorn.Server):
    def __init__(self, gateway: Gateway, access: Access, drain: float = DRAIN_SECONDS) -> None:
        config = uvicorn.Config(
            create_app(gateway, access),
            lifespan="off",
            ws="none",
            http=BoundedProtocol,
            # Also how many are accepted at once, ahead of the limit on connections.
            backlog=128,
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            # Longer than clients keep idle connections, so that they never reuse a closing one.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=int(drain) + 2,
        )
        super().__init__(config)
        self._gateway = gateway
        self._drain = drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(self._drain, self._gateway.interrupt)
        loop.call_later(self._drain + 1, self._hang_up)
        await super().shutdown(sockets)
        await self._gateway.intake.close()

    def _hang_up(self) -> None:
        """On clients that neither read their last frame nor finish their upload."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
