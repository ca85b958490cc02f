"""Who may call the server: the key, and the origins and host names that it answers."""

import hmac
import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers

ANY_ORIGIN = "*"
# No web page can have one of these. Any page can make its origin "null", so that is foreign.
_DESKTOP_SCHEMES = ("app://", "file://", "tauri://", "vscode-file://", "vscode-webview://")


@dataclass(frozen=True)
class Access:
    key: str | None = field(default=None, repr=False)
    origins: frozenset[str] = frozenset()
    """Foreign origins to let in, spelled as browsers send them."""
    manages_models: bool = False
    """Whether clients may download and delete models."""

    def accepts_key(self, headers: Headers) -> bool:
        if self.key is None:
            return True
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Clients that send both headers often have a placeholder in one.
        offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return any(hmac.compare_digest(offer.encode(), self.key.encode()) for offer in offers)

    def accepts_origin(self, origin: str, host: str) -> bool:
        """`host` is the request's Host header, which makes the server's own origin."""
        origin, host = origin.lower(), host.lower()
        return (
            not self.origins.isdisjoint((ANY_ORIGIN, origin))
            or origin in (f"http://{host}", f"https://{host}")
            or origin.startswith(_DESKTOP_SCHEMES)
            or _is_this_machine(_name_in(origin))
        )

    def accepts_host(self, host: str, address: str) -> bool:
        """`address` is where the connection came in.

        A site that points its own name at loopback passes for the server's origin, so there the
        name has to be one that no site can own.
        """
        if not is_loopback(address) or ANY_ORIGIN in self.origins:
            return True
        name = _name_in(f"//{host}")
        return (
            _is_this_machine(name)
            or name.endswith(".internal")  # How containers name their host.
            or name == socket.gethostname().lower()
            or name in map(_name_in, self.origins)
        )


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _is_this_machine(name: str) -> bool:
    return name in ("localhost", "0.0.0.0") or name.endswith(".localhost") or is_loopback(name)


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return (urlsplit(url).hostname or "").removesuffix(".")
    return ""
