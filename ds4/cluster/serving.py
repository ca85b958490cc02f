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
from ds4.server.run import listen, serve
from ds4.service.startup import start
from ds4.settings import Parallel, Settings

log = logging.getLogger(__name__)

_LONGEST_FAREWELL = 5.0
"""Seconds that rank 0 gives its last step. It may be waiting for a rank that is gone."""

_LAST_WORDS = threading.Lock()
"""Two threads may notice the same failure, and one tells of it."""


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
    # Python could not raise KeyboardInterrupt while start-up waits for another rank.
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
    farewell = threading.Timer(_LONGEST_FAREWELL, _abandon, ["the other ranks do not answer"])
    try:
        service = start(settings, leader)
        with sock, always_closing(service.close):
            _watch(link, settings.step_timeout, lambda: os.kill(os.getpid(), signal.SIGTERM))
            serve(service, sock, access)
            if link.broken.is_set():
                _abandon(link.failure)
            farewell.start()
    finally:
        leader.dismiss()
        farewell.cancel()


def _follow(link: Link, settings: Settings, way: Parallel) -> None:
    with link.together(Ds4Error):
        pass  # Rank 0 checks its flags and opens its port here.
    follower = Follower(link, settings, way)
    try:
        # Start-up has no time limit. It is over at the first rest.
        if follower.follow(until="rest"):
            # Ctrl-C reaches every rank on the launcher's machine, and rank 0 has replies to end.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            _watch(link, settings.step_timeout, lambda: _abandon(link.failure))
            follower.follow()
    except Exception as error:
        if not link.broken.is_set():
            log.exception("Rank %d failed", link.rank)
        raise link.fail(str(error)) from error


def _watch(link: Link, timeout: float, on_failure: Callable[[], None]) -> None:
    """JACCL never reports a lost peer, and no backend reports one that has frozen."""

    def watch() -> None:
        started = time.monotonic()
        while not link.broken.wait(min(1, timeout / 4)):
            if time.monotonic() - max(started, link.heard_at) > timeout:
                link.fail(f"a rank has been silent for over {timeout:g} s")
        on_failure()

    threading.Thread(target=watch, name="ds4-cluster-watch", daemon=True).start()


def _abandon(reason: str) -> NoReturn:
    """An orderly exit would wait for MLX's threads, which wait for the missing rank."""
    _LAST_WORDS.acquire()
    print(f"ds4-server: {reason}", file=sys.stderr, flush=True)
    os._exit(1)
