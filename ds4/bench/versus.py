"""Measures mlx_lm.server and ds4 in turn, with one model and the same prompts."""

import contextlib
import json
import random
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ds4.bench.client.client import Client
from ds4.bench.client.process import peak_memory
from ds4.bench.comparison import Comparison, Pair, compare
from ds4.bench.errors import BenchError
from ds4.bench.harness.plan import Plan
from ds4.bench.harness.run import run_suites
from ds4.bench.launch import PEER_READY, clean_environment, ds4_command, launch, mlx_lm_command
from ds4.bench.report import Measure, Report

PEER, OURS = "mlx_lm.server", "ds4"
SUITES = ("length", "concurrency", "next-turn", "agent", "speculation")

_PEAK = Measure(key="peak_bytes", label="Peak memory", unit="bytes", better="lower")


@dataclass(frozen=True)
class Model:
    name: str
    """Fit to share: a hub name, or a folder's own name."""
    path: Path


@dataclass(frozen=True)
class Match:
    model: Model
    comparison: Comparison
    """A is mlx_lm.server, and B is ds4."""
    peak_memory: Pair
    doctor: dict[str, Any]
    """What `ds4 doctor --json` says of the model."""
    plan: Plan


def find(name: str | None) -> Model:
    """Downloads the model if need be. None is ds4's default model."""
    # Imported here, so that --help answers at once.
    from ds4.model.source.find import find_model

    source = find_model(name, trusted=False)
    is_folder = Path(source.name).expanduser().exists()
    return Model(Path(source.name).resolve().name if is_folder else source.name, source.path)


def measure(
    model: Model,
    kernels: str,
    plan: Plan,
    deadline: float,
    folder: Path,
    progress: Callable[[int, str], None],
) -> Match:
    """Only one server runs at a time, so the model must fit in memory once.

    Each logs to a folder of its name in `folder`.
    """
    seed, finished = random.getrandbits(64), 0

    def run(
        name: str, command: list[str], suites: Sequence[str], log: str = "server.log"
    ) -> tuple[Report, int | None]:
        def tell(done: int, text: str) -> None:
            progress(finished + done, f"{name}: {text}")

        nonlocal finished
        tell(0, "starting")
        (folder / name).mkdir(exist_ok=True)
        with (
            launch(
                command, folder / name / log, PEER_READY if name == PEER else "v1/models"
            ) as server,
            contextlib.closing(Client(server.endpoint, deadline)) as client,
        ):
            try:
                report = run_suites(client, plan, suites, folder / name, tell, seed)
            except BenchError as error:
                raise BenchError(f"{name}, which logs to {folder / name / log}: {error}") from error
            peak = peak_memory(server.pid)
        if any(finding.code == "interrupted" for finding in report.findings):
            raise KeyboardInterrupt
        finished += len(suites)
        return report.model_copy(update={"model": f"{model.name} on {name}"}), peak

    flags = [f"--model={model.path}", f"--kernels={kernels}"]
    progress(0, "checking ds4's kernels")
    doctor = _doctor(flags)
    theirs, their_peak = run(PEER, mlx_lm_command(model.path), SUITES)
    if any(finding.code == "no-tools" for finding in theirs.all_findings):
        plan = replace(plan, agent_tools_as_text=True)
    # mlx_lm.server does not draft by default, so ds4 drafts only where drafts are the subject.
    plain, our_peak = run(OURS, ds4_command([*flags, "--spec-type=none"]), SUITES[:-1])
    drafted, _ = run(OURS, ds4_command(flags), SUITES[-1:], "server-with-drafts.log")
    joined = {
        "findings": list(dict.fromkeys(plain.findings + drafted.findings)),
        "sections": plain.sections + drafted.sections,
        "requests": plain.requests + drafted.requests,
        "settings": plain.settings | {"suites": list(SUITES)},
    }
    ours = plain.model_copy(update=joined)
    return Match(model, compare(theirs, ours), Pair(_PEAK, their_peak, our_peak), doctor, plan)


def _doctor(flags: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "ds4.cli.main", "doctor", "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise BenchError(f"ds4 doctor could not load the model: {last}")
    return dict(json.loads(done.stdout))
