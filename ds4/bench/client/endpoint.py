"""A server's address, and untimed look-ups in its routes."""

import ipaddress
from dataclasses import dataclass, field

import httpx2
from pydantic import JsonValue

from ds4.bench.errors import BenchError


@dataclass(frozen=True)
class Endpoint:
    root: httpx2.URL
    """What comes before /v1."""
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, api_key: str | None = None) -> "Endpoint":
        """Takes the address as people paste it: bare, with /v1, or with a whole route."""
        try:
            parsed = httpx2.URL(url.strip() if "://" in url else f"http://{url.strip()}")
        except httpx2.InvalidURL as error:
            raise BenchError(f"{url!r} is not a URL: {error}") from error
        if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
            raise BenchError(f"{url!r} is not an http or https URL")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise BenchError("the API key holds a character that cannot go in a header")
        path = parsed.path.rstrip("/")
        for suffix in ("/completions", "/chat", "/v1"):
            path = path.removesuffix(suffix)
        return cls(parsed.copy_with(path=path + "/", query=None, fragment=None), api_key)

    def __str__(self) -> str:
        return str(self.root.copy_with(userinfo=b"")).rstrip("/")

    @property
    def is_local(self) -> bool:
        try:
            address = ipaddress.ip_address(self.root.host)
        except ValueError:
            return self.root.host == "localhost"
        return address.is_loopback or address.is_unspecified

    @property
    def port(self) -> int:
        return self.root.port or (443 if self.root.scheme == "https" else 80)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def connect(self) -> httpx2.Client:
        """For the routes that are not timed."""
        return httpx2.Client(
            base_url=self.root, headers=self.headers, timeout=5, trust_env=not self.is_local
        )


def lookup(http: httpx2.Client, route: str, *keys: str) -> JsonValue:
    """A value in a route's JSON, or None: not every server has every route."""
    try:
        value: JsonValue = http.get(route).raise_for_status().json()
    except (httpx2.HTTPError, ValueError):
        return None
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
