"""`ds4 service`, in a temporary home, with stand-ins for launchctl and systemctl."""

import os
import plistlib
import shlex
import sys

import pytest

from ds4.cli.commands import service
from ds4.cli.main import main

STAND_IN = """#!/bin/sh
echo "$*" >> "$HOME/calls"
if [ "$1" = print ]; then exit 113; fi
if [ -e "$HOME/broken" ]; then echo "No user session" >&2; exit 1; fi
"""
ODD = 'my "models" 100% $HOME \\ <x>'


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("launchctl", "systemctl"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    for variable in ("HOME", "PATH", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setenv("DS4_API_KEY", "secret")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def calls(home):
    lines = (home / "calls").read_text().splitlines()
    (home / "calls").unlink()
    return lines


def test_launchd(home, monkeypatch):
    monkeypatch.setattr(service, "_manager", service._Launchd)
    main(["service", "install", "--port", "9000", "-m", ODD])
    file = home / "Library/LaunchAgents/ds4.server.plist"
    agent = plistlib.loads(file.read_bytes())
    assert agent["ProgramArguments"][-5:] == ["ds4.cli.serve", "--port", "9000", "-m", ODD]
    assert agent["EnvironmentVariables"]["DS4_API_KEY"] == "secret"
    assert (agent["WorkingDirectory"], file.stat().st_mode & 0o777) == (str(home), 0o600)
    assert calls(home)[-1] == f"bootstrap gui/{os.getuid()} {file}"
    main(["service", "uninstall"])
    assert calls(home)[0] == f"bootout gui/{os.getuid()}/ds4.server"
    assert not file.exists()


def test_systemd(home, monkeypatch, capsys):
    monkeypatch.setattr(service, "_manager", service._Systemd)
    main(["service", "install", "-m", ODD])
    file = service._Systemd().file
    assert file.is_relative_to(home)
    unit = file.read_text()
    words = shlex.split(unit.partition("ExecStart=")[2].splitlines()[0])
    assert (words[0], words[-1]) == (f":{sys.executable}", ODD.replace("%", "%%"))
    assert 'Environment="DS4_API_KEY=secret"\n' in unit
    assert [call.split()[1] for call in calls(home)] == ["daemon-reload", "restart", "enable"]

    (home / "broken").touch()
    with pytest.raises(SystemExit, match="failed: No user session"):
        main(["service", "install"])
    assert file.read_text() == unit
    (home / "broken").unlink()

    for _ in range(2):
        main(["service", "uninstall"])
    assert calls(home)[1:] == ["--user disable --now ds4.service", "--user daemon-reload"]
    assert "No service is installed" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--prot", "1"], ["--spec-type", "x"], ["-m", "a\nUser=root"]])
def test_a_mistake_installs_nothing(home, flags):
    with pytest.raises(SystemExit):
        main(["service", "install", *flags])
    assert sorted(file.name for file in home.iterdir()) == ["launchctl", "systemctl"]
