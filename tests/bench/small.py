"""A plan small enough for tests, and a run with it."""

import contextlib
from dataclasses import replace

from ds4.bench.client.client import Client
from ds4.bench.client.endpoint import Endpoint
from ds4.bench.harness.bench import Bench
from ds4.bench.harness.plan import Plan
from ds4.bench.harness.reply_log import ReplyLog
from ds4.bench.harness.run import run_suites

SMALL = Plan(
    repeats=1,
    short_prompt=70,
    prompt_lengths=(70, 300),
    reply_tokens=16,
    callers=(1, 4),
    thinking_tokens=24,
    cliff_contexts=(128,),
    conversation_tokens=150,
    pause_seconds=0.05,
    agent_system_characters=1600,
    agent_file_functions=1,
    agent_reply_tokens=24,
    tool_seconds=0,
    reading_seconds=0,
    sustained_tokens=60,
    sample_seconds=0.02,
)


def run(url, folder, *suites, deadline=60, api_key=None, **plan):
    with contextlib.closing(Client(Endpoint.parse(url, api_key), deadline)) as client:
        return run_suites(client, replace(SMALL, **plan), suites, folder, lambda *_: None)


@contextlib.contextmanager
def benching(url, folder, **plan):
    """For one suite, without the checks."""
    with contextlib.closing(Client(Endpoint.parse(url), 60)) as client:
        yield Bench(client, replace(SMALL, **plan), ReplyLog(folder), lambda _: None)


def findings(report):
    return {finding.code: finding.text for finding in report.all_findings}


def column(report, key):
    [section] = report.sections
    return [row.values[key] for row in section.rows]
