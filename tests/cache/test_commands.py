"""The disk tier through the commands."""

import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from ds4.bench.launch import launch
from ds4.cli import serve
from ds4.cli.main import main
from ds4.paths import cache_folder
from tests.support.disk import stored_bytes, stored_files
from tests.support.driving import PATIENCE, text


def test_after_kill_9_the_same_prompt_is_served_from_disk(tiny_model, tmp_path):
    folder, log = tiny_model("qwen3_5").path, tmp_path / "log"
    command = [sys.executable, "-m", "ds4.cli.serve", "-m", str(folder), "--kernels", "off"]
    messages = [{"role": "user", "content": "The sea is wide. " * 31}]

    @contextmanager
    def ask_new_server():
        with launch(command, log) as server, server.endpoint.connect() as http:
            body = {"messages": messages, "logprobs": True}
            response = http.post("v1/chat/completions", json=body)
            reply = response.raise_for_status().json()
            scores = [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
            yield psutil.Process(server.pid), reply["usage"], scores

    with ask_new_server() as (process, usage, cold):
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        for _ in range(PATIENCE * 20):
            if len(list(cache_folder().glob("checkpoints/*/*.safetensors"))) == 2:
                break
            time.sleep(0.05)
        process.kill()
    with ask_new_server() as (_, usage, warm):
        # All but the two tokens that open the reasoning, which the next turn will not have.
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 2
    assert warm == pytest.approx(cold, abs=1e-3)
    assert "cached (disk)" in log.read_text()


def test_ls_shows_each_model_and_clear_deletes_only_checkpoints(restart, root, capsys):
    restart().run(text(50), 1)
    driver = restart("qwen3_5")
    driver.run(text(70), 1)
    driver.idle_status()
    main(["cache", "ls", "--kv-disk-dir", str(root)])
    heading, plain, recurrent, total = capsys.readouterr().out.splitlines()
    assert heading.split()[:5] == ["MODEL", "KEY", "TOKENS", "FILES", "MB"]
    assert [plain.split()[at] for at in (0, 2, 3)] == ["tiny-qwen3", "50", "1"]
    assert [recurrent.split()[at] for at in (0, 2, 3)] == ["tiny-qwen3_5", "69", "2"]
    assert ("in use" in plain, "in use" in recurrent) == (False, True)
    assert total == f"3 files ({stored_bytes(root) / 2**20:.1f} MB) in {root}"

    foreign = [root / "model.safetensors", stored_files(root)[0].with_name("notes.txt")]
    for path in foreign:
        path.write_text("mine")
    main(["cache", "clear", "--kv-disk-dir", str(root)])
    output = capsys.readouterr()
    assert output.out.startswith("Deleted 3 files")
    assert "A server is using" in output.err
    assert {path for path in root.rglob("*") if path.is_file()} == set(foreign)


def test_a_missing_folder_is_empty_and_a_file_is_an_error(root, capsys):
    main(["cache", "ls"])
    assert capsys.readouterr().out == f"0 files (0.0 MB) in {cache_folder() / 'checkpoints'}\n"
    root.write_text("mine")
    with pytest.raises(SystemExit, match=f"ds4: cannot delete {root}: Not a directory"):
        main(["cache", "clear", "--kv-disk-dir", str(root)])


@pytest.mark.parametrize(
    "flag", ["--kv-disk-bits=4", "--kv-disk-space-mb=-1", "--kv-cache-min-tokens=0"]
)
def test_a_bad_value_names_its_flag(flag, capsys):
    with pytest.raises(SystemExit):
        serve.main([flag])
    assert f"argument {flag.partition('=')[0]}: " in capsys.readouterr().err
