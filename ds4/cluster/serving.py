"""The life of a rank's process: joining, serving or following, and never hanging at the end."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import mlx.core as mx

from ds4.cluster.follower import Follower
from ds4.cluster.leader import Leader, for_cluster
from ds4.cluster.link import Link
from ds4.errors import Ds4Error
from ds4.interrupts import always_closing
from ds4.server.http.access import Access
from ds4.server.listening import listen
from ds4.server.run import serve
from ds4.service.models.registry import Registry
from ds4.service.startup import start
from ds4.settings import Parallel, Settings

log = logging.getLogger(__name__)

_LAST_STEP_SECONDS = 5.0
"""How long rank 0's last step may take at shutdown. It may be waiting for a rank that is gone."""

_exiting = threading.Lock()
"""Two threads may notice the same failure. Only the first prints it."""


def join() -> Link | None:
    """None if mlx.launch has started only this rank."""
    try:
        group = mx.distributed.init()
    except (RuntimeError, ValueError) as error:
        raise Ds4Error(f"cannot join the cluster: {error}") from error
    return Link(group) if group.size() > 1 else None


def run_rank(
    link: Link, settings: Settings, way: Parallel, host: str, port: int, access: Access
) -> None:
    # Ctrl-C kills at start-up, as Python cannot run a handler while MLX waits for another rank.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        if link.rank == 0:
            _lead(link, settings, way, host, port, access)
        else:
            _follow(link, settings, way)
    finally:
        if link.broken.is_set():
            _abandon(link.failure)


def _lead(
    link: Link, settings: Settings, way: Parallel, host: str, port: int, access: Access
) -> None:
    with link.together(Ds4Error):
        settings, sock = for_cluster(settings), listen(host, port)
    leader = Leader(link, way)
    deadline = threading.Timer(_LAST_STEP_SECONDS, _abandon, ["the other ranks do not answer"])
    try:
        service = start(settings, leader)
        with sock, always_closing(service.close):
            _watch(link, settings.step_timeout, lambda: os.kill(os.getpid(), signal.SIGTERM))
            serve(Registry.of(service), sock, access)
            if link.broken.is_set():
                _abandon(link.failure)
            deadline.start()
    finally:
        leader.dismiss()
        deadline.cancel()


def _follow(link: Link, settings: Settings, way: Parallel) -> None:
    with link.together(Ds4Error):
        pass  # Rank 0 checks its flags and opens its port here.
    follower = Follower(link, settings, way)
    try:
        # Start-up has no time limit. The first order to rest marks its end.
        if follower.follow(until="rest"):
            # Ctrl-C reaches all ranks on one machine, but rank 0 needs the others to end replies.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            _watch(link, settings.step_timeout, lambda: _abandon(link.failure))
            follower.follow()
    except Exception as error:
        if not link.broken.is_set():
            log.exception("Rank %d failed", link.rank)
        raise link.fail(str(error)) from error


def _watch(link: Link, timeout: float, on_failure: Callable[[], None]) -> None:
    """Fails the link after a silence. JACCL never reports a lost peer, nor any backend a hang."""

    def watch() -> None:
        started = time.monotonic()
        while not link.broken.wait(min(1, timeout / 4)):
            if time.monotonic() - max(started, link.heard_at) > timeout:
                link.fail(f"a rank has been silent for over {timeout:g} s")
        on_failure()

    threading.Thread(target=watch, name="ds4-cluster-watch", daemon=True).start()


def _abandon(reason: str) -> NoReturn:
    """Exits at once. An orderly exit would wait for MLX's threads, which wait for a lost rank."""
    _exiting.acquire()
    print(f"ds4-server: {reason}", file=sys.stderr, flush=True)
    os._exit(1)
