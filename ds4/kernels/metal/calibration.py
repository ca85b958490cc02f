"""Settles each verdict, from the store or by a check that may kill the process."""

import atexit
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from ds4.kernels.decode_step import DecodeStep
from ds4.kernels.metal.case import Case
from ds4.kernels.metal.check import Clock, judge
from ds4.kernels.metal.step_check import KERNEL, Choose, StepCheck
from ds4.kernels.metal.store import VerdictStore
from ds4.kernels.ops import Ops
from ds4.kernels.verdict import Verdict

log = logging.getLogger(__name__)

_DIED = "the process died in its check"


def settle(
    cases: Iterable[Case],
    candidate: Callable[[Case], Ops],
    step: DecodeStep | None,
    choose: Choose,
    clock: Clock,
) -> tuple[Verdict, ...]:
    """Judges each case on its `candidate` ops, and then the kept ones together on `step`.

    It ends by choosing the cases that passed both. Returns a verdict for each case, followed by
    the step's if there was one to check.
    """

    def judge_case(case: Case, known: Verdict | None) -> Verdict:
        return judge(case, candidate(case), clock, known.ratio if known else None)

    store, verdicts, whole = VerdictStore.for_this_machine(), {}, []
    try:
        with store.locked():
            for case in cases:
                crashed = Verdict(case.kernel, case.shape, "crashed", detail=_DIED)
                verdicts[case] = _settle(crashed, partial(judge_case, case), store)
            if step and (kept := _kept(verdicts)):
                check = StepCheck(step, kept, choose, clock)
                whole.append(_settle(check.refusal("crashed", _DIED), check.judge, store))
    except OSError as error:
        # With nowhere to note a crash, a kernel that crashes would do so at every start.
        log.warning("Metal kernels are off, because their verdicts cannot be stored: %s", error)
        verdicts, whole = {}, []
    for verdict in (*verdicts.values(), *whole):
        _report(verdict)
    for case, verdict in verdicts.items():
        if whole and (outcome := whole[0].dropped.get(case.name)):
            verdicts[case] = replace(verdict, outcome=outcome, detail="in the whole decode step")
    choose(_kept(verdicts))
    return (*verdicts.values(), *whole)


def _kept(verdicts: dict[Case, Verdict]) -> list[Case]:
    return [case for case, verdict in verdicts.items() if verdict.outcome == "kept"]


def _settle(
    crashed: Verdict, check: Callable[[Verdict | None], Verdict], store: VerdictStore
) -> Verdict:
    """`check` is given any earlier pass. `crashed` is what stays stored if it kills the process."""
    key, stored = (crashed.kernel, crashed.shape), store.read()
    known = stored.get(key)
    if known and known.outcome != "kept":
        return known
    if known:
        # It has passed before, so if the process dies now it was probably killed from outside.
        # With no verdict stored, the next start then checks the kernel in full.
        store.write({other: verdict for other, verdict in stored.items() if other != key})
    else:
        store.write(stored | {key: crashed})

    def save() -> None:
        store.write(stored)

    # Ctrl-C ends the main thread without unwinding this one, and must not count as a crash.
    atexit.register(save)
    try:
        # A kept kernel is compared again, which compiles it now and not during a request.
        stored[key] = check(known)
    finally:
        atexit.unregister(save)
        save()
    return stored[key]


def _report(verdict: Verdict) -> None:
    is_step = verdict.kernel == KERNEL
    name = f"Metal kernel {verdict.kernel} ({verdict.shape})"
    if is_step:
        name = "The decode step on Metal kernels"
    if verdict.outcome == "kept":
        level = logging.INFO if is_step else logging.DEBUG
        log.log(level, "%s is kept, at %.2f times the speed of stock ops", name, verdict.ratio)
        for kernel, outcome in verdict.dropped.items():
            level = logging.INFO if outcome == "slower" else logging.WARNING
            log.log(
                level, "Metal kernel %s: %s in that step. Stock ops run instead", kernel, outcome
            )
    elif verdict.outcome == "slower":
        log.info("%s is no faster than stock ops here, so they run instead", name)
    else:
        log.warning(
            "%s: %s (%s). Stock ops run instead. `ds4 doctor --recheck` tries it again.",
            name,
            verdict.outcome,
            verdict.detail.partition("\n")[0],
        )
