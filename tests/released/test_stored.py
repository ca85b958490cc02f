"""What the release stored still opens, and programs that read its output still can.

The page's stored data is tested in `tests/page/test_stored.py`, which has the browser.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from ds4.bench import cli as bench
from ds4.bench.report import Report
from ds4.cli.main import main
from tests.released.exchanges import SCRIPT, field_facts, missing, reply_facts
from tests.released.samples import MIN_TOKENS, PROMPT, SAMPLES, recorded, restore_model
from tests.server.deployment import deploy
from tests.support.architectures import CACHE_KINDS
from tests.support.reference import cold_distributions

REPORT = Path(__file__).parents[1] / "bench" / "report-v1.json"


@pytest.mark.parametrize("kind", CACHE_KINDS)
def test_a_request_resumes_from_the_releases_checkpoint(kind, tmp_path):
    """The directory's key includes mlx-lm's version, so an upgrade of mlx-lm fails here too."""
    model = SimpleNamespace(path=restore_model(kind, tmp_path))
    disk = shutil.copytree(SAMPLES / "checkpoints", tmp_path / "checkpoints")
    prompt = [*PROMPT, 7, 8, 9]
    with deploy(model, kv_disk_dir=disk, kv_cache_min_tokens=MIN_TOKENS) as server:
        reply = server.post(
            "/v1/completions", prompt=prompt, max_tokens=1, temperature=0, logprobs=0
        )
    # Windows and recurrent state were saved at a mark, one token before the prompt's end.
    stored = len(PROMPT) if kind == "plain" else len(PROMPT) - 1
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == stored
    cold = cold_distributions(model.path, prompt)[-1].max()
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx([cold], abs=1e-4)


def test_the_cache_command_lists_the_releases_checkpoints(tmp_path, capsys):
    disk = shutil.copytree(SAMPLES / "checkpoints", tmp_path / "checkpoints")
    main(["cache", "ls", "--kv-disk-dir", str(disk)])
    listing = capsys.readouterr().out
    assert all(kind in listing for kind in CACHE_KINDS)


def test_a_report_opens_whole(tmp_path):
    reread = json.loads(Report.load(REPORT).model_dump_json(by_alias=True))
    assert not missing(field_facts(json.loads(REPORT.read_text())), field_facts(reread))
    assert bench.main(["compare", str(REPORT), str(REPORT), "--out", str(tmp_path)]) == 0


def test_a_trace_line_keeps_its_fields_and_is_appended(tiny_model, tmp_path):
    old, trace = recorded("trace"), tmp_path / "trace"
    trace.write_text(json.dumps(old) + "\n")
    with deploy(tiny_model(script=SCRIPT), trace=trace) as server:
        for case in ("text", "call"):
            reply_facts(server.http, f"POST /v1/chat/completions {case} whole")
            server.settle()
    first, *_, last = map(json.loads, trace.read_text().splitlines())
    assert (first, last["version"]) == (old, old["version"])
    assert not missing(field_facts(old), field_facts(last))


def test_the_doctors_report_keeps_its_fields(tiny_model, capsys):
    main(["doctor", "--json", "-m", str(tiny_model(script=SCRIPT).path), "--kernels", "off"])
    old, new = recorded("doctor"), json.loads(capsys.readouterr().out)
    assert new["format"] == old["format"]
    assert set(old.pop("machine")) <= set(new["machine"])
    assert not missing(field_facts(old), field_facts(new))
