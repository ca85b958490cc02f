"""Keeps other people's programs off the network while a script tries them against ds4."""

import os
import socket
import subprocess
import sys

_INSIDE = "DS4_SCRIPT_ISOLATED"


def restart_on_loopback_only() -> None:
    """Runs this script again in a network namespace that has only loopback, and returns there."""
    if sys.platform != "linux":
        sys.exit("network namespaces need Linux")
    if _INSIDE not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {_INSIDE: "1", "HF_HUB_OFFLINE": "1"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("the namespace has interfaces other than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
