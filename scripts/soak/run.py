"""The course of a soak: rounds of load on a server that is killed, suspended and restarted."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from itertools import cycle

import httpx2

from scripts.soak import loads
from scripts.soak.client import Client
from scripts.soak.memory import judge_growth, judge_peak
from scripts.soak.oracle import Oracle
from scripts.soak.saved_chats import SavedChats
from scripts.soak.server import HANG_SECONDS, MB, STEP_TIMEOUT_SECONDS, Server, SoakError

_ROUND_SECONDS = 10
_REST_SECONDS = 1.5
"""Rebuilds run only while the server is idle, and memory is compared at rest."""
_SAVED_WITHIN_SECONDS = 10
_ROUNDS_PER_SUSPENSION = 8
_LARGE_REQUESTS: dict[str, Callable[[httpx2.AsyncClient], Awaitable[None]]] = {
    "16 bodies of 28 MB": loads.large_bodies,
    "bodies of 2 million values": loads.many_values,
    "floods of spaces": loads.space_floods,
    "schemas past the limit": loads.huge_schemas,
    "huge schemas with hang-ups": loads.abandoned_schemas,
    "128 choices": partial(loads.many_choices, letters=1000),
    "long log-probabilities": partial(loads.long_logprobs, tokens=300),
}


class Soak:
    def __init__(self, server: Server, oracle: Oracle, clients: int, seed: int) -> None:
        self.tally: Counter[str] = Counter()
        self._server = server
        self._clients = [Client(n, seed, oracle, self.tally) for n in range(clients)]
        self._before_kill = SavedChats(oracle, f"{seed} kill")
        self._before_hangup = SavedChats(oracle, f"{seed} hangup")
        self._large_requests = cycle(_LARGE_REQUESTS)

    async def run(self, seconds: float) -> None:
        async with self._serving() as http:
            await self._rounds(http, seconds / 5)
            await self._kill_during(self._load(http, HANG_SECONDS), min(seconds / 10, 3))
        async with self._serving() as http:
            await self._kill_after_chats(http)
        async with self._serving() as http:
            await self._resume(http, self._before_kill, "kill -9")
            samples = await self._rounds(http, seconds * 4 / 5)
            await self._before_hangup.begin(http)
            self._server.stop(signal.SIGHUP)
        for source, count in self._server.cache_hits().items():
            self.tally[f"cache hits after the restart, from {source}"] = count
        async with self._serving() as http:
            await self._resume(http, self._before_hangup, "SIGHUP")
            await loads.abandoned_schemas(http)
            self._server.stop(signal.SIGTERM)
        self._server.check_files()
        print(judge_peak(self._server.peak_resident_bytes))
        print(judge_growth(samples))

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[httpx2.AsyncClient]:
        try:
            url = await self._server.start()
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
            async with httpx2.AsyncClient(
                base_url=url, timeout=HANG_SECONDS, limits=limits, trust_env=False
            ) as http:
                yield http
        finally:
            self._server.kill()

    async def _rounds(self, http: httpx2.AsyncClient, seconds: float) -> list[int]:
        """Returns the server's resident size at rest after each round."""
        samples: list[int] = []
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            suspends = len(samples) % _ROUNDS_PER_SUSPENSION == 1
            try:
                async with asyncio.timeout(_ROUND_SECONDS + HANG_SECONDS):
                    await self._load(http, min(left, _ROUND_SECONDS), suspends=suspends)
                    while not await self._server.check_health(http):
                        await asyncio.sleep(0.05)
            except TimeoutError:
                raise SoakError(f"a request or its cache hung for {HANG_SECONDS} s") from None
            await asyncio.sleep(min(_REST_SECONDS, seconds / 5))
            self._server.check_log()
            samples.append(self._server.resident_bytes())
            answers = sum(n for name, n in self.tally.items() if name.startswith("right"))
            print(f"{answers} right answers, {samples[-1] / MB:.1f} MB resident", flush=True)
        return samples

    async def _load(
        self, http: httpx2.AsyncClient, seconds: float, *, suspends: bool = False
    ) -> None:
        end = time.monotonic() + seconds

        async def repeat(action: Callable[[httpx2.AsyncClient], Awaitable[object]]) -> None:
            await action(http)
            while time.monotonic() < end:
                await action(http)

        async with asyncio.TaskGroup() as group:
            for action in (self._watch, self._ask_much, *(each.act for each in self._clients)):
                group.create_task(repeat(action))
            if suspends:
                await asyncio.sleep(seconds / 5)
                await self._server.suspend(STEP_TIMEOUT_SECONDS + 1)
                self.tally["suspensions past the step timeout"] += 1

    async def _watch(self, http: httpx2.AsyncClient) -> None:
        await self._server.check_health(http)
        await asyncio.sleep(0.2)

    async def _ask_much(self, http: httpx2.AsyncClient) -> None:
        name = next(self._large_requests)
        await _LARGE_REQUESTS[name](http)
        self.tally[f"large requests: {name}"] += 1

    async def _kill_after_chats(self, http: httpx2.AsyncClient) -> None:
        """The engine is never idle from before the chats begin until it is killed."""

        async def generate() -> None:
            while True:  # These replies are too short to be saved, so they evict nothing on disk.
                await loads.many_choices(http, letters=8, tokens=40)

        streams = [asyncio.create_task(generate()) for _ in range(2)]

        async def keep_busy() -> None:
            await asyncio.gather(*streams)

        await self._before_kill.begin(http)
        await self._kill_during(keep_busy(), _SAVED_WITHIN_SECONDS)

    async def _kill_during(self, work: Coroutine[None, None, None], after_seconds: float) -> None:
        load = asyncio.create_task(work)
        await asyncio.wait([load], timeout=after_seconds)
        if load.done():
            load.result()
        # Nothing runs between these two, so no client sees the dead port.
        self._server.kill()
        load.cancel()
        await asyncio.gather(load, return_exceptions=True)
        self._server.check_log()
        self.tally["kills under load"] += 1
        print("killed the server under load", flush=True)

    async def _resume(self, http: httpx2.AsyncClient, chats: SavedChats, event: str) -> None:
        self.tally[f"chats found on disk after {event}"] += await chats.resume(http, event)
