"""One run against one server: the checks, the suites, and the report of both."""

from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path

from pydantic import TypeAdapter

from ds4.bench import machine
from ds4.bench.client.client import Client
from ds4.bench.client.endpoint import Endpoint, lookup
from ds4.bench.figures import printable
from ds4.bench.harness import checks
from ds4.bench.harness.bench import Bench
from ds4.bench.harness.plan import Plan
from ds4.bench.harness.reply_log import ReplyLog
from ds4.bench.report import Finding, Report, Section
from ds4.bench.suites import SUITES

_FACTS = ("owned_by", "architecture", "quantization", "context_length", "kernels")


def run_suites(
    client: Client,
    plan: Plan,
    suites: Sequence[str],
    folder: Path,
    progress: Callable[[int, str], None],
    seed: int | None = None,
) -> Report:
    """`progress` gets the number of suites done, and what is being measured now.

    Runs with the same `seed` send the same prompts, so each needs a server that has not seen them.
    """
    created = datetime.now().astimezone().isoformat(timespec="seconds")
    hardware = machine.describe()
    sections: list[Section] = []
    reply_log = ReplyLog(folder)
    bench = Bench(client, plan, reply_log, lambda text: progress(len(sections), text))

    bench.chance.seed(seed)
    run_seed = bench.seed()

    bench.announce("first request")
    listed = _models(client.endpoint)
    greeting = checks.greet(client, list(listed))
    findings = checks.canary(bench)
    try:
        bench.calibrate()
        findings += checks.replay(bench)
        for name in suites:
            reply_log.suite = name
            # One server may need more checks or retries than another, and so draw more prompts.
            bench.chance.seed(f"{run_seed} {name}")
            sections.append(SUITES[name](bench))
        reply_log.suite = "checks"
        # The check is repeated, because load can corrupt a cache that was sound at the start.
        known = {finding.code for finding in findings}
        findings += [finding for finding in checks.canary(bench) if finding.code not in known]
    except KeyboardInterrupt:
        text = f"The run was interrupted after {len(sections)} of {len(suites)} suites."
        findings.append(Finding(code="interrupted", text=text))

    only_model = next(iter(listed)) if len(listed) == 1 else None
    named = client.model or only_model or (greeting and greeting.model)
    server = {"url": str(client.endpoint), **listed.get(named or "", {})}
    if greeting and greeting.fingerprint:
        server["fingerprint"] = printable(greeting.fingerprint)
    return Report(
        created=created,
        model=printable(named or "unnamed model"),
        server=server,
        machine=hardware,
        settings={
            "suites": list(suites),
            "temperature": 0,
            "timeout": client.deadline,
            **TypeAdapter(Plan).dump_python(plan, mode="json"),
        },
        findings=findings + reply_log.findings() + checks.limitations(client),
        sections=sections,
        requests=reply_log.requests,
    )


def _models(endpoint: Endpoint) -> dict[str, dict[str, str]]:
    """Each model that the server lists, with what it says of it."""
    with endpoint.connect() as http:
        listing = lookup(http, "v1/models", "data")
    return {
        str(entry["id"]): {key: printable(str(entry[key])) for key in _FACTS if entry.get(key)}
        for entry in (listing if isinstance(listing, list) else [])
        if isinstance(entry, dict) and "id" in entry
    }
