"""The ds4 service command: runs ds4-server at login, under launchd or systemd."""

import argparse
import os
import plistlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import platformdirs

from ds4.cli.configuration import Configuration
from ds4.cli.console import Commands, new_command
from ds4.cli.options import add_settings
from ds4.cli.server_options import add_server_options
from ds4.errors import Ds4Error, os_errors

_LABEL = "ds4.server"
_UNIT = "ds4.service"
_STOP_SECONDS = 60
"""How long the server may take to write its checkpoints."""
_VARIABLES = (
    *("DS4_API_KEY", "DS4_CACHE_DIR", "DS4_CONFIG", "DS4_SHARED_MODELS"),
    *("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"),
    *("PATH", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"),
)
"""A service does not inherit the shell's environment, so these are written into its file."""


def add_command(commands: Commands) -> None:
    parser = new_command(commands, "service", "run ds4-server whenever you are logged in", None)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    install = new_command(
        actions, "install", "start it now and at login, with these flags", _install
    )
    add_server_options(install)
    add_settings(install)
    new_command(actions, "uninstall", "stop it and remove the service", _uninstall)


def _install(arguments: argparse.Namespace) -> None:
    # A mistake must show here, and not in the log of a service that keeps restarting.
    Configuration(arguments).settings()
    flags = arguments.words[2:]
    command = [sys.executable, "-P", "-m", "ds4.cli.serve", *flags]
    environment = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    # Relative paths keep their meaning.
    folder = str(Path.cwd())
    if not all(map(str.isprintable, [*command, *environment.values(), folder])):
        raise Ds4Error("a service's flags, folder and variables cannot hold control characters")
    manager = _manager()
    earlier = manager.file.read_bytes() if manager.file.is_file() else None
    _write(manager.file, manager.describe(command, environment, folder))
    try:
        manager.start()
    except Ds4Error:
        _write(manager.file, earlier)
        raise
    print(f"Installed {manager.file}\nThe server is starting. Its log: {manager.log}")


def _uninstall(_arguments: argparse.Namespace) -> None:
    manager = _manager()
    if not manager.file.exists():
        print(f"No service is installed: there is no {manager.file}")
        return
    manager.remove()
    print(f"Stopped the server, and removed {manager.file}")


class _Launchd:
    def __init__(self) -> None:
        self.file = Path.home() / "Library/LaunchAgents" / f"{_LABEL}.plist"
        self.log = str(Path.home() / "Library/Logs/ds4.log")
        self._domain = f"gui/{os.getuid()}"

    def describe(self, command: list[str], environment: dict[str, str], folder: str) -> bytes:
        agent = {
            "Label": _LABEL,
            "ProgramArguments": command,
            "EnvironmentVariables": environment,
            "WorkingDirectory": folder,
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": _STOP_SECONDS,
            # launchd throttles any other type.
            "ProcessType": "Interactive",
            "StandardOutPath": self.log,
            "StandardErrorPath": self.log,
        }
        return plistlib.dumps(agent)

    def start(self) -> None:
        self._stop()
        _call("launchctl", "bootstrap", self._domain, str(self.file))

    def remove(self) -> None:
        self._stop()
        _write(self.file, None)

    def _stop(self) -> None:
        service = f"{self._domain}/{_LABEL}"
        _call("launchctl", "bootout", service, check=False)
        # bootout can return while the server is still stopping.
        deadline = time.monotonic() + _STOP_SECONDS + 5
        while _call("launchctl", "print", service, check=False):
            if time.monotonic() > deadline:
                raise Ds4Error(f"launchctl cannot stop {service}")
            time.sleep(0.2)


class _Systemd:
    def __init__(self) -> None:
        self.file = platformdirs.user_config_path("systemd") / "user" / _UNIT
        self.log = f"journalctl --user -u {_UNIT}"

    def describe(self, command: list[str], environment: dict[str, str], folder: str) -> bytes:
        def quoted(word: str) -> str:
            return '"{}"'.format(word.replace("\\", "\\\\").replace('"', '\\"'))

        lines = [
            "[Unit]",
            "Description=ds4 chat server",
            "[Service]",
            "Type=exec",
            # The colon turns off the expansion of $NAME.
            f"ExecStart={' '.join(map(quoted, [f':{command[0]}', *command[1:]]))}",
            f"WorkingDirectory={folder}",
            *(f"Environment={quoted(f'{name}={value}')}" for name, value in environment.items()),
            "Restart=on-failure",
            "RestartSec=10",
            f"TimeoutStopSec={_STOP_SECONDS}",
            "[Install]",
            "WantedBy=default.target",
        ]
        return "".join(f"{line}\n" for line in lines).replace("%", "%%").encode()

    def start(self) -> None:
        _call("systemctl", "--user", "daemon-reload")
        _call("systemctl", "--user", "restart", _UNIT)
        _call("systemctl", "--user", "enable", _UNIT)

    def remove(self) -> None:
        _call("systemctl", "--user", "disable", "--now", _UNIT)
        _write(self.file, None)
        _call("systemctl", "--user", "daemon-reload")


def _manager() -> _Launchd | _Systemd:
    return _Launchd() if os.uname().sysname == "Darwin" else _Systemd()


def _write(file: Path, content: bytes | None) -> None:
    """None deletes the file. Only its owner can read it, because it may hold the API key."""
    with os_errors("write", file):
        if content is None:
            file.unlink(missing_ok=True)
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, prefix=".", delete=False) as new:
            new.write(content)
        Path(new.name).replace(file)


def _call(*command: str, check: bool = True) -> bool:
    """Whether the command succeeded. With `check`, it must."""
    with os_errors("run", command[0]):
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if check and result.returncode:
        cause = " ".join(result.stderr.split()) or f"status {result.returncode}"
        raise Ds4Error(f"`{' '.join(command)}` failed: {cause}")
    return result.returncode == 0
