"""Measures embedding speed beside sentence-transformers, and a chat's token gaps during indexing.

Run it with `uv run --group oracle python -m scripts.performance.embeddings`. It exits with status 1
if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
from openai import OpenAI
from sentence_transformers import SentenceTransformer

import ds4
from ds4.bench import prose
from ds4.bench.launch import ds4_command, launch
from ds4.model.source.find import CPU_DEFAULT, find_model

_LEAST_RATIO, _MOST_GAP_SECONDS, _TOLERANCE = 1.0, 0.5, 1e-3
_SENTENCE, _PASSAGE = (30, 150), (300, 800)
"""The range of a text's characters."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--chat-model", default=CPU_DEFAULT)
    parser.add_argument("--passages", type=int, default=1000, help="indexed beside the chat")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    count = options.passages
    workloads = {
        "sentences": _texts(count // 2, _SENTENCE),
        "passages": _texts(count // 8, _PASSAGE),
    }
    folder = find_model(options.model, trusted=False).path
    peer = SentenceTransformer(str(folder))
    with ds4.load(folder) as model:
        ratios = [_compare(model, peer, *work, options.repeats) for work in workloads.items()]
    gap = _longest_gap(options.chat_model, folder, _texts(count, _PASSAGE))
    met = min(ratios) >= _LEAST_RATIO and gap < _MOST_GAP_SECONDS
    print(
        f"Targets (ratios {_LEAST_RATIO}, gap {_MOST_GAP_SECONDS} s): {'met' if met else 'MISSED'}"
    )
    sys.exit(not met)


def _texts(count: int, characters: tuple[int, int]) -> list[str]:
    sizes = np.random.default_rng(0).integers(*characters, count)
    return [prose.passage(int(size), seed) for seed, size in enumerate(sizes)]


def _compare(
    model: ds4.Model, peer: SentenceTransformer, name: str, texts: list[str], repeats: int
) -> float:
    """Returns the median ratio of ds4's rate to the peer's. The two run in turn."""
    sides = (lambda part: model.embed(part, truncate=True), peer.encode)
    ours, theirs = (embed(texts[:32]) for embed in sides)
    if (error := abs(ours - theirs).max()) > _TOLERANCE:
        sys.exit(f"The two give other vectors: they differ by {error:.1e}")
    seconds = np.empty((repeats, len(sides), 2))
    for repeat, side in np.ndindex(repeats, len(sides)):
        began = time.perf_counter(), time.process_time()
        sides[side](texts)
        seconds[repeat, side] = np.subtract((time.perf_counter(), time.process_time()), began)
    rates = len(texts) / np.median(seconds[:, :, 0], axis=0)
    ratios, cpu_ratios = (seconds[:, 1] / seconds[:, 0]).T
    print(
        f"{len(texts)} {name}: ds4 {rates[0]:.0f} a second, sentence-transformers {rates[1]:.0f}; "
        f"ratio {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}), "
        f"{np.median(cpu_ratios):.2f} by CPU time; vectors differ by {error:.0e}"
    )
    return float(np.median(ratios))


def _longest_gap(chat_model: str, encoder: Path, passages: list[str]) -> float:
    """One request loads the encoder and indexes the passages, while a reply streams."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        Path(scratch, "encoder").symlink_to(encoder)
        flags = ["-m", chat_model, "--model-dir", scratch, "--spec-type", "none"]
        with launch(ds4_command(flags), Path(scratch, "server.log")) as server:
            client = OpenAI(base_url=f"{server.endpoint}/v1", api_key="unused", max_retries=0)
            stream = client.chat.completions.create(
                model=chat_model,
                messages=[{"role": "user", "content": prose.story_request()}],
                stream=True,
                logprobs=True,  # Every token then has a chunk, even one with no text.
                temperature=1,
                extra_body={"ignore_eos": True},
            )
            alone = [time.perf_counter() for _ in zip(range(20), stream, strict=False)][2:]
            request = {"model": "encoder", "input": passages, "truncate": True}
            # The reply is not parsed, which would hold up the thread that reads the chat.
            body = request | {"encoding_format": "float"}
            indexing = pool.submit(client.post, "/embeddings", cast_to=bytes, body=body)
            arrivals = alone[-1:]
            for _ in stream:
                arrivals.append(time.perf_counter())
                if indexing.done():
                    break
            else:
                sys.exit("The chat ended before the indexing did")
            indexing.result()
            stream.close()
    usual, gaps = ([b - a for a, b in pairwise(times)] for times in (alone, arrivals))
    print(
        f"Indexing {len(passages)} passages beside a chat took {sum(gaps):.1f} s. The longest gap "
        f"between tokens was {max(gaps):.2f} s and the mean {statistics.mean(gaps):.3f} s, against "
        f"a mean of {statistics.mean(usual):.3f} s alone"
    )
    return max(gaps)


if __name__ == "__main__":
    main()
