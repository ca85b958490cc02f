"""Settles the verdict on each case, from memory or by a check that may kill the process."""

import atexit
import logging
from collections.abc import Callable, Iterable

from ds4.kernels.metal.case import Case
from ds4.kernels.metal.check import Clock, judge
from ds4.kernels.metal.store import VerdictStore
from ds4.kernels.ops import Ops
from ds4.kernels.verdict import Verdict

log = logging.getLogger(__name__)


def settle(
    cases: Iterable[Case], candidate: Callable[[Case], Ops], store: VerdictStore, clock: Clock
) -> dict[Case, Verdict]:
    try:
        with store.locked():
            verdicts = {case: _settle(case, candidate(case), store, clock) for case in cases}
    except OSError as error:
        # With nowhere to note a crash, a kernel that crashes would do so at every start.
        log.warning("Metal kernels are off, because their verdicts cannot be stored: %s", error)
        return {}
    for verdict in verdicts.values():
        _report(verdict)
    return verdicts


def _settle(case: Case, candidate: Ops, store: VerdictStore, clock: Clock) -> Verdict:
    key, stored = (case.kernel, case.shape), store.read()
    known = stored.get(key)
    if known and known.outcome != "kept":
        return known
    if known:
        # It has passed before, so a death now is more likely a kill: it costs only a full check.
        store.write({other: verdict for other, verdict in stored.items() if other != key})
    else:
        store.write(
            stored | {key: Verdict(*key, "crashed", detail="the process died in its check")}
        )

    def save() -> None:
        store.write(stored)

    # Ctrl-C ends the main thread, and never unwinds this one. It is no crash.
    atexit.register(save)
    try:
        # A kept kernel is compared again, which compiles it now and not during a request.
        stored[key] = judge(case, candidate, clock, known.ratio if known else None)
    finally:
        atexit.unregister(save)
        save()
    return stored[key]


def _report(verdict: Verdict) -> None:
    name = f"Metal kernel {verdict.kernel} ({verdict.shape})"
    if verdict.outcome == "kept":
        log.debug("%s is kept, at %.2f times the speed of stock ops", name, verdict.ratio)
    elif verdict.outcome == "slower":
        log.info("%s is no faster than stock ops here, so they run instead", name)
    else:
        log.warning(
            "%s: %s (%s). Stock ops run instead. `ds4 doctor --recheck` tries it again.",
            name,
            verdict.outcome,
            verdict.detail.partition("\n")[0],
        )
