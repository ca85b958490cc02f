"""Times other clients beside each of the largest requests, and measures the server's memory.

Run it with `python -m scripts.performance.stalls`. Each row has a new server on a loopback port.
It exits with status 1 if a token gap or /health misses the target. Other flags go to the server.
"""

import argparse
import asyncio
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx2

from scripts.soak import loads
from scripts.soak.server import MB, ServerProcess

TARGET_SECONDS = 0.5
_COMPLETIONS = "/v1/completions"
_NEIGHBOUR = {"prompt": "1 2 3 4 5 6", "temperature": 0, "ignore_eos": True, "stream": True}

Load = Callable[[httpx2.AsyncClient], Awaitable[None]]


@dataclass
class Waits:
    """The longest of each kind, in seconds."""

    token_gap: float = 0
    health: float = 0
    newcomer: float = 0
    """For the whole reply to a new request for one token."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--reply-tokens", type=int, default=15_000)
    parser.add_argument("--prompt-tokens", type=int, default=20_000)
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    options, server_flags = parser.parse_known_args()

    # The load comes from another process, so that its own work does not delay the measurements.
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, spawn) as sender:
        folder = Path(name)
        sender.submit(_build_tiny_model, folder / "tiny").result()
        real = ["--model", options.model, "--memory-mb", "700", *server_flags]
        tiny = [
            "--model",
            str(folder / "tiny"),
            "--ctx",
            "32768",
            "--memory-mb",
            "300",
            *server_flags,
        ]
        rows: dict[str, tuple[list[str], Load]] = {
            "Nothing": (real, _nothing),
            "The first schema": (real, loads.first_schema),
            "Six schemas past the limit": (real, loads.huge_schemas),
            "Six schemas of 6,000 properties, abandoned": (real, loads.abandoned_schemas),
            "Floods of spaces": (real, loads.space_floods),
            "16 bodies of 28 MB": (real, loads.large_bodies),
            "4 bodies of 2 million values": (real, loads.many_values),
            f"`top_logprobs: 20` on {options.reply_tokens:,} tokens": (
                tiny,
                partial(loads.long_logprobs, tokens=options.reply_tokens),
            ),
            f"`n: 128` on {options.prompt_tokens:,} tokens": (
                tiny,
                partial(loads.many_choices, letters=options.prompt_tokens),
            ),
        }
        print(
            "| Beside | Token gap, s | `/health`, s | Newcomer, s | Growth, MB | Took, s | Target |"
        )
        print("| --- | ---: | ---: | ---: | ---: | ---: | --- |")
        met = [
            asyncio.run(_run_row(row, ServerProcess(flags, folder / "server.log"), load, sender))
            for row, (flags, load) in rows.items()
            if options.only in row
        ]
    return 0 if all(met) else 1


async def _run_row(row: str, server: ServerProcess, load: Load, sender: Executor) -> bool:
    """Prints the row, and returns whether it met the target."""
    try:
        url = await server.start()
        async with _client(url) as http:
            await http.post(_COMPLETIONS, json=_NEIGHBOUR | {"max_tokens": 20})
            before_bytes, began, waits = server.resident_bytes(), time.monotonic(), Waits()
            async with asyncio.TaskGroup() as group:
                observers = (_follow_stream, _poll_health, _send_newcomers)
                tasks = [group.create_task(observe(http, waits)) for observe in observers]
                await asyncio.sleep(0.5)
                await asyncio.wrap_future(sender.submit(_send, load, url))
                while (await http.get("/health")).json()["intake"]["preparing"]:
                    await asyncio.sleep(0.1)
                seconds = time.monotonic() - began - 0.5
                await asyncio.sleep(1)  # What follows a response may stall others too.
                for task in tasks:
                    task.cancel()
        server.check_log()
    finally:
        server.kill()
    met = max(waits.token_gap, waits.health) < TARGET_SECONDS
    growth_mb = (server.peak_resident_bytes - before_bytes) / MB
    print(
        f"| {row} | {waits.token_gap:.2f} | {waits.health:.2f} | {waits.newcomer:.2f}"
        f" | {growth_mb:.0f} | {seconds:.1f} | {'met' if met else 'MISSED'} |",
        flush=True,
    )
    return met


async def _follow_stream(http: httpx2.AsyncClient, waits: Waits) -> None:
    while True:
        body, last = _NEIGHBOUR | {"max_tokens": 2000}, None
        async with http.stream("POST", _COMPLETIONS, json=body) as response:
            try:
                async for line in response.raise_for_status().aiter_lines():
                    if line.startswith("data:"):
                        now = time.monotonic()
                        waits.token_gap, last = max(waits.token_gap, now - (last or now)), now
            finally:  # A gap that is still open at the end counts too.
                now = time.monotonic()
                waits.token_gap = max(waits.token_gap, now - (last or now))


async def _poll_health(http: httpx2.AsyncClient, waits: Waits) -> None:
    while True:
        began = time.monotonic()
        (await http.get("/health")).raise_for_status()
        waits.health = max(waits.health, time.monotonic() - began)
        await asyncio.sleep(0.02)


async def _send_newcomers(http: httpx2.AsyncClient, waits: Waits) -> None:
    while True:
        began = time.monotonic()
        (await http.post(_COMPLETIONS, json=_NEIGHBOUR | {"max_tokens": 1})).raise_for_status()
        waits.newcomer = max(waits.newcomer, time.monotonic() - began)
        await asyncio.sleep(0.5)


async def _nothing(http: httpx2.AsyncClient) -> None:
    await asyncio.sleep(1)


def _send(load: Load, url: str) -> None:
    async def send() -> None:
        async with _client(url) as http:
            await load(http)

    asyncio.run(send())


def _client(url: str) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(base_url=url, timeout=600, trust_env=False)


def _build_tiny_model(folder: Path) -> None:
    """A real model would take many minutes for the long rows."""
    from tests.support.script import Script
    from tests.support.tiny import build_model

    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 32768}
    build_model(folder, script=Script(endless=True), config=sizes)


if __name__ == "__main__":
    sys.exit(main())
