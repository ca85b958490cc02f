"""Swap two trained chat models that do not fit together, under concurrent chats.

    uv run python -m scripts.check_swaps [--swaps 20] [FIRST SECOND --memory-mb MB]

It passes if no request fails, resident memory is flat, and each later turn of a chat computes only
its new message.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from statistics import median

import httpx2
import psutil

from ds4.chat.conversation import Chat, Message
from ds4.chat.format import ChatFormat
from ds4.model.memory import MB
from ds4.model.source.find import find_model
from ds4.model.source.source import ModelSource
from ds4.model.source.tokenizer import load_tokenizer

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
MOST_GROWTH = 1.05


@contextmanager
def server_process(folder: Path, *flags: str) -> Iterator[tuple[str, psutil.Process, Path]]:
    """Runs ds4-server on a free loopback port. Yields its URL, its process and its log."""
    log = folder / "ds4.log"
    command = [sys.executable, "-m", "ds4.cli.serve", "--port", "0", *flags]
    command += ["--kv-disk-dir", str(folder / "checkpoints")]
    keyless = os.environ | {"DS4_API_KEY": ""}
    with log.open("wb") as file, subprocess.Popen(command, stderr=file, env=keyless) as process:
        try:
            while not (found := re.search(r"Serving .* at (http://\S+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield found[1], psutil.Process(process.pid), log
        finally:
            process.terminate()
    if process.returncode or "Traceback" in log.read_text():
        sys.exit(f"{log.read_text()}\nds4-server ended with status {process.returncode}")


class Run:
    def __init__(self, http: httpx2.Client, process: psutil.Process, log: Path, swaps: int) -> None:
        self._http, self._process, self._log, self._wanted_swaps = http, process, log, swaps
        self.resident_mb: dict[str, list[int]] = defaultdict(list)
        """After each reply, by the model that gave it."""
        self.recomputed: list[int] = []
        """For each later turn, the tokens before its new message that were not cached."""

    @property
    def swaps(self) -> int:
        return self._log.read_text().count("Unloading")

    def chat(self, source: ModelSource, topic: str) -> None:
        chats = ChatFormat(
            load_tokenizer(source), vocabulary=source.config["vocab_size"], think=False
        )
        question, history = Message("user", f"Name one more {topic}."), list[Message]()
        while self.swaps < self._wanted_swaps:
            messages = [{"role": m.role, "content": m.content} for m in (*history, question)]
            body = {"model": source.name, "messages": messages, "max_tokens": 6, "temperature": 0}
            reply = self._http.post("/v1/chat/completions", json=body).raise_for_status().json()
            if reply["model"] != source.name:
                sys.exit(f"{reply['model']} answered for {source.name}")
            self.resident_mb[source.name].append(self._process.memory_info().rss // MB)
            if history:
                old = chats.next_prefix(Chat(tuple(history[:-1])), history[-1])
                assert old is not None
                cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                self.recomputed.append(max(0, len(old.tokens) - cached))
            history += [question, Message("assistant", reply["choices"][0]["message"]["content"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, help="two hub names")
    parser.add_argument("--swaps", type=int, default=20)
    parser.add_argument("--memory-mb", default="900", help="enough for each, and not for both")
    parser.add_argument("--threads", default=str(os.cpu_count()))
    arguments = parser.parse_args()
    sources = [find_model(name, False) for name in arguments.models]
    flags = ["-m", sources[0].name, "--memory-mb", arguments.memory_mb, "-t", arguments.threads]
    with (
        tempfile.TemporaryDirectory() as scratch,
        server_process(Path(scratch), *flags, "--nothink") as (url, process, log),
        httpx2.Client(base_url=url, timeout=600, trust_env=False) as http,
        ThreadPoolExecutor() as clients,
    ):
        run = Run(http, process, log, arguments.swaps)
        chats = product(sources, ("animal", "city"))
        for chat in [clients.submit(run.chat, *chat) for chat in chats]:
            chat.result()
        print(f"{run.swaps} swaps, {sum(map(len, run.resident_mb.values()))} replies, none failed")
    print(f"{len(run.recomputed)} later turns computed {sum(run.recomputed)} old tokens again")
    is_flat = True
    for name, sizes in run.resident_mb.items():
        # The first third includes the replies from before the other model had ever been loaded.
        third = max(1, len(sizes) // 3)
        middle, last = median(sizes[-2 * third : -third] or sizes), median(sizes[-third:])
        print(f"{name}: {middle:.0f} MB resident in the middle third, {last:.0f} in the last")
        print(f"  after each reply: {sizes}")
        is_flat &= last <= middle * MOST_GROWTH
    sys.exit(not is_flat or any(run.recomputed))


if __name__ == "__main__":
    main()
