"""The course of a soak: rounds of load, with a kill -9 after the first fifth of the time."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2

from ds4.model.memory import MB
from scripts.soak.client import Client
from scripts.soak.memory import ALLOWED_GROWTH, LEAST_SAMPLES, growth
from scripts.soak.oracle import Oracle
from scripts.soak.server import PATIENCE, Server, SoakError

_ROUND_SECONDS = 10
_REST_SECONDS = 1.5
"""The server writes checkpoints to disk only when it is idle."""


class Soak:
    def __init__(self, server: Server, oracle: Oracle, clients: int, seed: int) -> None:
        self.tally: Counter[str] = Counter()
        self._server = server
        self._clients = [Client(n, seed, oracle, self.tally) for n in range(clients)]

    async def run(self, seconds: float) -> None:
        async with self._serving() as http:
            await self._rounds(http, seconds / 5)
            await self._kill_under_load(http, min(seconds / 10, 3))
        async with self._serving() as http:
            samples = await self._rounds(http, seconds * 4 / 5)
            self._server.stop()
        self._server.check_files()
        for source, count in self._server.cache_hits().items():
            self.tally[f"cache hits after the restart, from {source}"] = count
        _judge_memory(samples)

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[httpx2.AsyncClient]:
        try:
            url = await self._server.start()
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
            async with httpx2.AsyncClient(
                base_url=url, timeout=None, limits=limits, trust_env=False
            ) as http:
                yield http
        finally:
            self._server.kill()

    async def _rounds(self, http: httpx2.AsyncClient, seconds: float) -> list[int]:
        """Returns the server's resident size at rest after each round."""
        samples, end = [], time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            try:
                async with asyncio.timeout(_ROUND_SECONDS + PATIENCE):
                    await self._load(http, min(left, _ROUND_SECONDS))
                    while not await self._server.check_health(http):
                        await asyncio.sleep(0.05)
            except TimeoutError:
                raise SoakError(f"a request or its cache still hung after {PATIENCE} s") from None
            await asyncio.sleep(min(_REST_SECONDS, seconds / 5))
            self._server.check_log()
            samples.append(self._server.resident_bytes())
            answers = sum(n for name, n in self.tally.items() if name.startswith("right"))
            print(f"{answers} right answers, {samples[-1] / MB:.1f} MB resident", flush=True)
        return samples

    async def _load(self, http: httpx2.AsyncClient, seconds: float) -> None:
        end = time.monotonic() + seconds

        async def use(client: Client) -> None:
            await client.act(http)
            while time.monotonic() < end:
                await client.act(http)

        async def watch() -> None:
            while time.monotonic() < end:
                await self._server.check_health(http)
                await asyncio.sleep(0.2)

        async with asyncio.TaskGroup() as group:
            group.create_task(watch())
            for client in self._clients:
                group.create_task(use(client))

    async def _kill_under_load(self, http: httpx2.AsyncClient, after: float) -> None:
        load = asyncio.create_task(self._load(http, PATIENCE))
        await asyncio.wait([load], timeout=after)
        if load.done():
            load.result()
        # Nothing runs between these two, so no client sees the dead port.
        self._server.kill()
        load.cancel()
        await asyncio.gather(load, return_exceptions=True)
        self._server.check_log()
        self.tally["kills under load"] += 1
        print("killed the server under load", flush=True)


def _judge_memory(samples: list[int]) -> None:
    grown = growth(samples)
    if grown is None:
        print(f"memory NOT judged: that takes {LEAST_SAMPLES} rounds after the restart")
        return
    finding = f"memory changed by {grown / MB:+.1f} MB after warm-up"
    if grown > ALLOWED_GROWTH:
        raise SoakError(f"{finding}, and {ALLOWED_GROWTH // MB} MB are allowed")
    print(f"{finding}, within the {ALLOWED_GROWTH // MB} MB allowed")
