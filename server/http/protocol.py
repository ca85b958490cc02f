"""HTTP connections, of which only so many stay open."""

import asyncio
from resource import RLIMIT_NOFILE, getrlimit
from time import monotonic

from uvicorn.protocols.http.h11_impl import H11Protocol

from ds4.server.http.limits import MAX_CONNECTIONS


class BoundedProtocol(H11Protocol):
    """Past the limit, the connection that has been idle longest is closed: the new one, if all
    others are busy. uvicorn's own limit answers 503 but leaves silent connections open."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_since = monotonic()
        if len(self.connections) > min(MAX_CONNECTIONS, getrlimit(RLIMIT_NOFILE)[0] // 2):
            idle = (
                each
                for each in self.connections
                if isinstance(each, BoundedProtocol) and each._is_idle()
            )
            oldest = min(idle, key=lambda each: each._idle_since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def on_response_complete(self) -> None:
        self._idle_since = monotonic()
        super().on_response_complete()

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.transport.is_closing()
