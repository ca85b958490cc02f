"""Try lm-eval, LangGraph and pydantic-ai against a real server.

    uv venv FRAMEWORKS
    uv pip install --python FRAMEWORKS -r scripts/frameworks/requirements.txt
    uv run python -m scripts.frameworks FRAMEWORKS [lm-eval] [langgraph] [pydantic-ai] [--model M]

Without --model, a tiny scripted model stands in, which checks the protocol only. Linux only: all
runs in a network namespace that has only loopback, with a scratch home and telemetry off.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from ds4.model.source.find import find_model
from ds4.service.startup import start
from ds4.settings import Settings
from scripts.frameworks.reference import matches_mlx_lm
from scripts.isolation import restart_on_loopback_only
from tests.support.script import Script
from tests.support.serving import serving
from tests.support.tiny import build_model

PAGE = "https://example.org/sky"
CHECKS = ("lm-eval", "langgraph", "pydantic-ai")
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
}


def run_client(python: Path, check: str, home: Path, *arguments: str) -> Any:
    """What the check's `use_` module printed last, as JSON, or None if it failed."""
    module = Path(__file__).with_name(f"use_{check.replace('-', '_')}.py")
    result = subprocess.run(
        [python, module, *arguments],
        cwd=home,
        env={"HOME": str(home), "PATH": os.environ["PATH"], **_NO_TELEMETRY},
        stdout=subprocess.PIPE,
        text=True,
    )
    return None if result.returncode else json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("environment", type=Path, help="the venv that holds the frameworks")
    parser.add_argument("checks", nargs="*", default=CHECKS, help=", ".join(CHECKS))
    parser.add_argument("--model", help="a trained model's folder or hub name")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--memory-mb", type=int)
    arguments = parser.parse_args()
    python = (arguments.environment / "bin/python").absolute()
    if not python.exists():
        parser.error(f"{arguments.environment} is no virtual environment")
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"{min(unknown)} is not one of {', '.join(CHECKS)}")
    model = find_model(arguments.model, False).path.absolute() if arguments.model else None
    restart_on_loopback_only()

    logging.basicConfig(level=logging.INFO, format="ds4: %(message)s")
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        script = Script(call=("fetch", {"url": PAGE}))
        model = model or build_model(home / "model", script=script).path
        settings = Settings(
            model=str(model),
            think=False,
            context=4096,
            kv_disk_space_mb=0,
            threads=arguments.threads,
            memory_mb=arguments.memory_mb,
        )
        with closing(start(settings)) as service, serving(service) as url:
            results = {
                check: run_client(
                    python, check, home, url, str(model) if check == "lm-eval" else PAGE
                )
                for check in arguments.checks
            }
        passed = {}
        for check, result in results.items():
            if result and check == "lm-eval":
                print(f"{check}: {result['metrics']}")
                passed[check] = matches_mlx_lm(model, result["scored"])
            else:
                print(f"{check}: {result}")
                passed[check] = bool(result) and result["fetched"][:1] == [PAGE]
    for check, success in passed.items():
        print(f"{check}: {'passed' if success else 'FAILED'}")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
