"""Have real coding agents finish a task with a tool call, against a scripted model.

    npm install --prefix AGENTS @openai/codex opencode-ai @anthropic-ai/claude-code
    uv run python -m scripts.check_agents AGENTS [codex] [opencode] [claude]

Linux only. The server and the agents run in a network namespace that has only loopback, and
each agent gets an empty environment and a scratch home.
"""

import argparse
import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ds4.service.startup import start
from ds4.settings import Settings
from tests.support.script import Script
from tests.support.serving import serving
from tests.support.tiny import build_model

TASK = "Write the file."
SHELL_COMMAND = "echo treasure > found.txt"
# A token is a byte here, so the agents' prompts are long.
MODEL = {"max_position_embeddings": 2**18}

Environment = dict[str, str]


@dataclass(frozen=True)
class Agent:
    arguments: tuple[str, ...]
    call: tuple[str, dict[str, str]]
    """The call with which this agent runs a shell command."""
    configure: Callable[[Path, str], Environment]
    """Given the home and the server's URL, it does what docs/clients.md tells a user to."""


def configure_codex(home: Path, url: str) -> Environment:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        'model = "ds4"\nmodel_provider = "ds4"\nmodel_context_window = 262144\n\n'
        f'[model_providers.ds4]\nname = "ds4"\nbase_url = "{url}/v1"\nwire_api = "responses"\n'
    )
    return {}


def configure_opencode(home: Path, url: str) -> Environment:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"local": {"limit": {"context": 262144, "output": 8192}}},
    }
    path = home / ".config/opencode/opencode.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"model": "ds4/local", "provider": {"ds4": provider}}))
    return {}


def configure_claude(home: Path, url: str) -> Environment:
    return {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


AGENTS = {
    "codex": Agent(
        ("exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK),
        ("exec_command", {"cmd": SHELL_COMMAND}),
        configure_codex,
    ),
    "opencode": Agent(
        ("run", TASK),
        ("bash", {"command": SHELL_COMMAND, "description": "Write the file"}),
        configure_opencode,
    ),
    "claude": Agent(
        ("--print", TASK, "--permission-mode", "acceptEdits", "--allowedTools", "Bash(echo *)"),
        ("Bash", {"command": SHELL_COMMAND}),
        configure_claude,
    ),
}


def check(agent: Agent, program: Path, folder: Path) -> bool:
    home, project = folder / "home", folder / "project"
    home.mkdir()
    project.mkdir()
    script = Script(call=agent.call)
    model = build_model(folder / "model", script=script, certain=True, config=MODEL)
    settings = Settings(model=str(model.path), kv_disk_space_mb=0)
    with closing(start(settings)) as service, serving(service) as url:
        basics = {"HOME": str(home), "PATH": os.environ["PATH"]}
        result = subprocess.run(
            [program, *agent.arguments],
            cwd=project,
            env=basics | agent.configure(home, url),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=600,
        )
    print(result.stdout)
    found = project / "found.txt"
    wrote = found.exists() and found.read_text() == "treasure\n"
    return result.returncode == 0 and wrote and script.answer_text in result.stdout


def has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefix", type=Path, help="where npm installed the agents")
    parser.add_argument("agents", nargs="*", default=list(AGENTS), help=", ".join(AGENTS))
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    programs = {name: arguments.prefix / "node_modules/.bin" / name for name in arguments.agents}
    for name, program in programs.items():
        if name not in AGENTS or not program.exists():
            parser.error(f"{name} is not a known agent that is installed in {arguments.prefix}")
    if sys.platform != "linux":
        parser.error("network namespaces need Linux")
    if not arguments.isolated:
        again = [*sys.orig_argv[1:], "--isolated"]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *again])
    if not has_only_loopback():
        parser.error("the namespace has interfaces other than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    logging.basicConfig(level=logging.INFO, format="ds4: %(message)s")
    passed = {}
    for name, program in programs.items():
        with tempfile.TemporaryDirectory(dir=arguments.prefix) as folder:
            passed[name] = check(AGENTS[name], program.absolute(), Path(folder).absolute())
    for name, success in passed.items():
        print(f"{name}: {'passed' if success else 'FAILED'}")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
