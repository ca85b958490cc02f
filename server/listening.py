"""Opens the port. It needs none of the HTTP stack, so a taken port is reported at once."""

import socket

from ds4.errors import Ds4Error


def listen(host: str, port: int) -> socket.socket:
    """Claim the port. Clients that connect before `serve` wait for it."""
    if not 0 <= port <= 65535:
        raise Ds4Error(f"cannot listen on port {port}: it must be between 0 and 65535")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError):
        raise Ds4Error(f"cannot listen on {host!r}: it is no address or known host name") from None
    # IPv4 first: clients told "localhost" all try it, and only some try IPv6.
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        # asyncio turns off Nagle's delay only on sockets that name their protocol.
        sock = socket.socket(family, kind, protocol)
        try:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
            sock.listen()
        except OSError:
            sock.close()
            raise
    except OSError as error:
        raise Ds4Error(f"cannot listen on {host} port {port}: {error.strerror}") from None
    return sock


def url_of(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
