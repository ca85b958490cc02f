"""Have real coding agents finish a task with a tool call.

    npm install --prefix AGENTS @openai/codex opencode-ai @anthropic-ai/claude-code
    uv run python -m scripts.check_agents AGENTS [codex] [opencode] [claude]
    uv run python -m scripts.check_agents AGENTS opencode --model FOLDER

Without --model, each agent runs as a user would set it up, against a scripted model. With it, a
trained model must edit a file, and the agent's prompt and tools are cut down for a slow machine.

Linux only. The server and the agents run in a network namespace that has only loopback, and
each agent gets an empty environment and a scratch home.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ds4.model.source.find import find_model
from ds4.service.startup import start
from ds4.settings import Settings
from scripts.isolation import restart_on_loopback_only
from tests.support.script import Script
from tests.support.serving import serving
from tests.support.tiny import build_model

TASK = "Write the file."
EDIT = "In notes.txt, replace the word draft with the word final."
SHORT_PROMPT = "You edit files in the current folder by calling tools. Be brief."
SHELL_COMMAND = "echo treasure > found.txt"
# A token is a byte here, so the agents' prompts are long.
MODEL = {"max_position_embeddings": 2**18}

CODEX_CUTS = (
    'web_search = "disabled"',
    "include_permissions_instructions = false",
    "include_apps_instructions = false",
    "include_environment_context = false",
    "skills.include_instructions = false",
    "agents.enabled = false",
    "features.goals = false",
    "features.view_image = false",
    "tools.update_plan.enabled = false",
    "tools.experimental_request_user_input.enabled = false",
)

Environment = dict[str, str]


@dataclass(frozen=True)
class Agent:
    arguments: tuple[str, ...]
    """The task follows these."""
    call: tuple[str, dict[str, str]]
    """The call with which this agent runs a shell command."""
    configure: Callable[[Path, str, bool], Environment]
    """Given the home and the server's URL, it does what docs/clients.md tells a user to.

    If the third argument is true, it also makes the agent's prompt as short as it can.
    """


def configure_codex(home: Path, url: str, short: bool) -> Environment:
    lines = ['model = "ds4"', 'model_provider = "ds4"', "model_context_window = 262144"]
    if short:
        (home / "prompt.txt").write_text(SHORT_PROMPT)
        lines += [f'model_instructions_file = "{home}/prompt.txt"', *CODEX_CUTS]
    lines += ["[model_providers.ds4]", 'name = "ds4"', f'base_url = "{url}/v1"']
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text("\n".join([*lines, 'wire_api = "responses"\n']))
    return {}


def configure_opencode(home: Path, url: str, short: bool) -> Environment:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1"},
        "models": {"local": {"limit": {"context": 262144, "output": 8192}}},
    }
    config: dict[str, object] = {"model": "ds4/local", "provider": {"ds4": provider}}
    if short:
        build = {"prompt": SHORT_PROMPT, "steps": 6}
        config["agent"] = {"build": build, "title": {"disable": True}}
        config["permission"] = {"*": "deny", "read": "allow", "edit": "allow"}
    path = home / ".config/opencode/opencode.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(config))
    return {}


def configure_claude(home: Path, url: str, short: bool) -> Environment:
    return {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


AGENTS = {
    "codex": Agent(
        ("exec", "--skip-git-repo-check", "--sandbox", "workspace-write"),
        ("exec_command", {"cmd": SHELL_COMMAND}),
        configure_codex,
    ),
    "opencode": Agent(
        ("run",),
        ("bash", {"command": SHELL_COMMAND, "description": "Write the file"}),
        configure_opencode,
    ),
    "claude": Agent(
        ("--permission-mode", "acceptEdits", "--allowedTools", "Bash(echo *)", "--print"),
        ("Bash", {"command": SHELL_COMMAND}),
        configure_claude,
    ),
}


def run_agent(
    agent: Agent, program: Path, folder: Path, settings: Settings, task: str
) -> str | None:
    """Serves the model while the agent works in folder/project. Its output, or None on failure."""
    home = folder / "home"
    home.mkdir()
    with closing(start(settings)) as service, serving(service) as url:
        basics = {"HOME": str(home), "PATH": os.environ["PATH"]}
        result = subprocess.run(
            [program, *agent.arguments, task],
            cwd=folder / "project",
            env=basics | agent.configure(home, url, task == EDIT),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=3600,
        )
    print(result.stdout)
    return None if result.returncode else result.stdout


def check_scripted(agent: Agent, program: Path, folder: Path, settings: Settings) -> bool:
    script = Script(call=agent.call)
    model = build_model(folder / "model", script=script, certain=True, config=MODEL)
    output = run_agent(agent, program, folder, replace(settings, model=str(model.path)), TASK)
    found = folder / "project/found.txt"
    wrote = found.exists() and found.read_text() == "treasure\n"
    return wrote and script.answer_text in (output or "")


def check_trained(agent: Agent, program: Path, folder: Path, settings: Settings) -> bool:
    notes = folder / "project/notes.txt"
    notes.write_text("Status: draft\n")
    output = run_agent(agent, program, folder, settings, EDIT)
    text = notes.read_text() if notes.exists() else ""
    print(f"notes.txt: {text!r}")
    return output is not None and text.strip() == "Status: final"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefix", type=Path, help="where npm installed the agents")
    parser.add_argument("agents", nargs="*", default=list(AGENTS), help=", ".join(AGENTS))
    parser.add_argument("--model", help="a trained model's folder or hub name")
    parser.add_argument("--think", action="store_true", help="let the trained model think")
    parser.add_argument("--tokens", type=int, default=300, help="the limit on each reply")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--memory-mb", type=int)
    parser.add_argument("--trace", type=Path, help="write prompts and replies to this file")
    arguments = parser.parse_args()
    programs = {name: arguments.prefix / "node_modules/.bin" / name for name in arguments.agents}
    for name, program in programs.items():
        if name not in AGENTS or not program.exists():
            parser.error(f"{name} is not a known agent that is installed in {arguments.prefix}")
    model = find_model(arguments.model, False).path.absolute() if arguments.model else None
    restart_on_loopback_only()
    settings = Settings(
        model=model and str(model),
        think=arguments.think or model is None,
        max_tokens=arguments.tokens,
        kv_disk_space_mb=0,
        threads=arguments.threads,
        memory_mb=arguments.memory_mb,
        trace=arguments.trace,
    )
    check = check_trained if model else check_scripted

    logging.basicConfig(level=logging.INFO, format="ds4: %(message)s")
    passed = {}
    for name, program in programs.items():
        with tempfile.TemporaryDirectory(dir=arguments.prefix) as folder:
            Path(folder, "project").mkdir()
            passed[name] = check(
                AGENTS[name], program.absolute(), Path(folder).absolute(), settings
            )
    for name, success in passed.items():
        print(f"{name}: {'passed' if success else 'FAILED'}")
    sys.exit(not all(passed.values()))


if __name__ == "__main__":
    main()
