"""What every part shares: the sizes, the models, and a way to start each server."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from ds4.bench.client.client import Client
from ds4.bench.harness.plan import Plan
from ds4.bench.launch import PEER_READY, ds4_command, launch, mlx_lm_command
from scripts.performance import models
from scripts.performance.peer import Peer

_DEADLINE_SECONDS = 600
# The generated model reads a character as one token.
_AGENT = Plan(agent_system_characters=3000, agent_file_functions=5, pause_seconds=0.5)


@dataclass(frozen=True, kw_only=True)
class Sizes:
    repeats: int = 5
    turn_repeats: int = 3
    """Of `next-turn` and `agent`, whose repeats are slow."""
    prompt: int = 256
    reply: int = 128
    short_prompt: int = 16
    stock_prompt: int = 256
    stock_reply: int = 128
    memory_prompt: int = 2048
    contexts: tuple[int, ...] = (512, 1024, 2048, 4096)
    answer: int = 300
    pause_seconds: float = 3.0
    agent: Plan = _AGENT

    @property
    def close_repeats(self) -> int:
        """For ratios that lie within a few percent of their target, which noise would decide."""
        return 4 * self.repeats - 3


FULL = Sizes()
# Without Metal, stock MLX runs a 4-bit model at a few tokens a second, prefill included.
FULL_ON_CPU = Sizes(stock_prompt=24, stock_reply=12, memory_prompt=128)
SMOKE = Sizes(
    repeats=1,
    turn_repeats=1,
    prompt=12,
    reply=12,
    short_prompt=10,
    stock_prompt=10,
    stock_reply=4,
    memory_prompt=10,
    contexts=(96,),
    answer=12,
    pause_seconds=0.5,
    agent=Plan(
        agent_system_characters=0, agent_file_functions=1, reading_seconds=3.0, pause_seconds=0.2
    ),
)


@dataclass(frozen=True, kw_only=True)
class Setup:
    work: Path
    sizes: Sizes
    threads: int
    chosen_model: Path | None
    llama_python: str | None
    llama_binary: str | None = None
    memory_mb: int | None = None

    @property
    def model(self) -> Path:
        return self.chosen_model or models.smollm2_4bit(self.work)

    def ds4(
        self, model: Path, kernels: str = "auto", speculation: str = "none"
    ) -> contextlib.AbstractContextManager[Peer]:
        """Speculation is off unless it is the subject, as it would flatter every other rate."""
        flags = ["-m", str(model), "-t", str(self.threads)]
        flags += ["--kernels", kernels, "--spec-type", speculation]
        flags += ["--memory-mb", str(self.memory_mb)] if self.memory_mb else []
        return self._serve(f"ds4-kernels-{kernels}-spec-{speculation}", ds4_command(flags), model)

    def mlx_lm(self, model: Path) -> contextlib.AbstractContextManager[Peer]:
        return self._serve("mlx_lm.server", mlx_lm_command(model), model, PEER_READY)

    def llama_server(self, model: Path) -> contextlib.AbstractContextManager[Peer]:
        """With its defaults, but for the threads. It gets the folder's weights unquantized."""
        assert self.llama_binary is not None
        assert self.llama_python is not None
        gguf = models.gguf_of(model, self.llama_python)
        command = [self.llama_binary, "-m", str(gguf), "-t", str(self.threads), "--jinja"]
        return self._serve("llama-server", command, model, PEER_READY)

    def llama_cpp(self, python: str) -> contextlib.AbstractContextManager[Peer]:
        flags = {
            "model": models.smollm2_gguf(self.work, python),
            # Its defaults use half the cores and no GPU, and compute logits for the whole prompt.
            "n_threads": self.threads,
            "n_threads_batch": self.threads,
            "n_gpu_layers": -1,
            "logits_all": False,
            "verbose": False,
        }
        command = [python, "-m", "llama_cpp.server", *(f"--{k}={v}" for k, v in flags.items())]
        return self._serve("llama.cpp", command, self.model)

    @contextlib.contextmanager
    def _serve(
        self, name: str, command: list[str], model: Path, ready: str = "v1/models"
    ) -> Iterator[Peer]:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        with (
            launch(command, self.work / f"{name}.log", ready) as server,
            contextlib.closing(Client(server.endpoint, _DEADLINE_SECONDS)) as client,
        ):
            yield Peer(name, client, server.pid, tokenizer)
