"""What the disk tier writes, and what a restart gains from it."""

import shutil
import stat
import threading

import pytest

from ds4.cache.disk import files, loading, opening, saving, tier
from ds4.cache.disk.opening import open_tier
from ds4.model.state import layer_state
from ds4.settings import Settings
from tests.support import disk
from tests.support.disk import stored_bytes, stored_files, stored_labels, stored_marks, stored_rows
from tests.support.driving import PATIENCE, WIDE, text
from tests.support.folders import prepared


def assert_from_disk(driver, prompt, cached, **options):
    reply = driver.run(prompt, 3, **options)
    assert (reply.resume.source, reply.resume.cached) == ("disk", cached)
    driver.assert_cold(reply)
    return reply


def test_a_restart_serves_the_prompt_its_sequel_and_its_system_prompt(
    restart, architecture, monkeypatch
):
    monkeypatch.setattr(saving, "PIECE_BYTES", 8000)
    monkeypatch.setattr(saving, "MARK_GAP", 8)
    first = restart(architecture).run(text(90), 10, marks=(40,))
    assert_from_disk(restart(architecture), text(90), 89, marks=(40,))
    sequel = first.prompt + first.ids + text(5, 1)
    assert_from_disk(restart(architecture), sequel, 99, marks=(40,))
    other = assert_from_disk(restart(architecture), text(40) + text(9, 2), 40)
    assert other.resume.diverged == 40


@pytest.mark.parametrize(
    ("architecture", "options", "settings"),
    [
        ("gemma4_text", {}, {}),
        ("deepseek_v3", {}, {}),
        ("deepseek_v4", {}, {}),
        ("mamba2", {}, {}),
        ("qwen3_5", {"dtype": "bfloat16"}, {}),
        ("qwen3", {}, {"kv_bits": 4, "kv_disk_bits": 8}),
    ],
    ids=["shared rows", "latent", "pooled", "no rows", "bfloat16", "quantized"],
)
def test_every_kind_of_cache_comes_back_as_it_was_in_memory(
    restart, root, tiny_model, monkeypatch, architecture, options, settings
):
    monkeypatch.setattr(saving, "PIECE_BYTES", 9000)
    folder = tiny_model(architecture, script=None, **options).path
    driver = restart(folder, **settings)
    driver.run(text(50), 1, marks=(35,))
    driver.idle_status()
    kept = shutil.copytree(root, root.with_name("kept"))
    remembered = driver.run(text(35) + text(11, 1), 3)
    loaded = restart(folder, kv_disk_dir=kept, **settings).run(remembered.prompt, 3)
    assert (remembered.resume.source, remembered.resume.cached) == ("memory", 35)
    assert (loaded.resume.source, loaded.resume.cached) == ("disk", 35)
    assert loaded.logprobs == pytest.approx(remembered.logprobs, abs=1e-5)


def test_a_growing_chat_writes_only_new_rows_and_replaces_its_marks(restart, root, architecture):
    driver, before = restart(architecture), {}
    for length in (110, 180, 250):
        driver.run(text(length), 1, marks=(40,))
        assert driver.idle_status().disk_bytes == stored_bytes(root)
        now = {path: path.stat().st_ino for path in stored_files(root)}
        assert all(now[path] == inode for path, inode in before.items() if path in now)
        before = now
    if architecture == "qwen3":
        assert stored_rows(root) == [(0, 110), (110, 180), (180, 250)]
    else:
        assert stored_rows(root) == [(0, 40), (40, 109), (109, 179), (179, 249)]
        assert stored_marks(root) == [40, 249]


def test_conversations_share_the_files_of_their_common_prefix(restart, root):
    driver = restart()
    prompts = [text(100) + text(20, seed) for seed in (1, 2)]
    for prompt in prompts:
        driver.run(prompt, 1)
    driver = restart()
    assert stored_rows(root) == [(0, 120), (100, 120)]
    for prompt in prompts:
        assert_from_disk(driver, prompt, 119)


def test_a_mark_that_another_conversation_forks_from_stays(restart, root):
    driver = restart("qwen3_5")
    for seed in (1, 2):
        driver.run(text(40) + text(70, seed), 1, marks=(40,))
        driver.idle_status()
    driver.run(text(40) + text(140, 2), 1)
    driver.idle_status()
    assert stored_marks(root) == [40, 109, 179]


def test_reasoning_that_the_next_turn_drops_is_not_written(restart, root, architecture):
    driver = restart(architecture, rebuild="lazy")
    turn = driver.submit(text(50), 20, marks=(45,))
    assert turn.ended.wait(PATIENCE)
    driver.engine.prefetch(turn.ticket, text(45) + text(9, 1), ())
    driver.wait(turn)
    driver.idle_status()
    assert stored_rows(root) == [(0, 45)]


def test_writing_waits_for_a_short_rebuild_but_not_for_a_long_one(restart, root, monkeypatch):
    for overdue, first_file in ((PATIENCE, (0, 90)), (0, (0, 50))):
        monkeypatch.setattr(tier, "OVERDUE_SECONDS", overdue)
        driver = restart(prefill_chunk=16, kv_disk_dir=root / str(overdue))
        turn = driver.submit(text(50), 1)
        assert turn.ended.wait(PATIENCE)
        driver.engine.prefetch(turn.ticket, text(90), ())
        driver.wait(turn)
        driver.idle_status()
        rows = stored_rows(root / str(overdue))
        assert (rows[0], rows[-1][1]) == (first_file, 90)


def test_short_prompts_and_no_space_write_nothing(restart, root):
    restart(kv_disk_space_mb=0).run(text(50), 1)
    assert not root.exists()
    restart(kv_cache_min_tokens=51).run(text(50), 1)
    restart()
    assert stored_files(root) == []


def test_only_the_owner_can_read_the_folder_and_files(restart, root):
    restart().run(text(50), 1)
    restart()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (root, *sorted(root.rglob("*")))]
    assert modes == [0o700, 0o700, 0o600]


def test_a_slow_disk_holds_up_no_request_and_only_one_piece(restart, root, monkeypatch):
    monkeypatch.setattr(saving, "PIECE_BYTES", 20000)
    began, go, write, packed = threading.Event(), threading.Event(), files.write, []
    monkeypatch.setattr(files, "write", lambda *a: (began.set(), go.wait(PATIENCE), write(*a)))
    driver = restart()
    ops = driver.loop.cache._disk._snapshots._ops
    pack = ops.pack
    monkeypatch.setattr(ops, "pack", lambda *a: (packed.append(a[3]), pack(*a))[1])
    driver.run(text(100), 1)
    assert began.wait(PATIENCE)
    driver.run(text(120), 1)
    assert packed == [19, 19]
    go.set()
    driver.idle_status()
    assert sum(end - start for start, end in stored_rows(root)) == 120


def test_a_finished_chat_is_written_while_another_stream_runs(
    restart, root, architecture, overlap, monkeypatch
):
    monkeypatch.setattr(tier, "BUSY_SECONDS", 0)
    driver, seen = restart(architecture), []

    def is_written(stream):
        seen.append([label.end for label in stored_labels(root).values() if label.resumable])
        return chat.ended.is_set() and bool(seen[-1])

    monkeypatch.setattr(disk, "stored_files", lambda root: root.glob("*/*.safetensors"))
    with driver.paused():
        chat = driver.submit(text(100), 1)
        stream = driver.submit(text(9, 1), 3000, on_token=is_written)
    driver.wait(chat, stream)
    assert stream.outcome.reason == "stop"
    assert seen[-1][0] >= 99
    driver.assert_cold(stream)


def test_a_finished_choice_does_not_put_off_saving_while_its_siblings_run(
    restart, root, monkeypatch
):
    monkeypatch.setattr(tier, "BUSY_SECONDS", 0)
    monkeypatch.setattr("ds4.engine.engine._DELIVERY_GRACE", PATIENCE)
    monkeypatch.setattr(disk, "stored_files", lambda root: root.glob("*/*.safetensors"))
    driver, group = restart(), object()

    def is_written(stream):
        return any(label.resumable for label in stored_labels(root).values())

    with driver.paused():
        first = driver.submit(text(100), 1, group=group)
        second = driver.submit(text(9, 1), 1000, on_token=is_written, group=group)
    driver.wait(second, first)
    assert second.outcome.reason == "stop"


def test_a_miss_reads_no_file(restart, monkeypatch):
    restart().run(text(50), 1)
    driver = restart()
    monkeypatch.setattr(loading, "read_content", pytest.fail)
    monkeypatch.setattr(files, "own_paths", pytest.fail)
    assert driver.run(text(50, 1), 1).resume.source == "none"


def test_streams_go_on_during_a_load_and_a_cancelled_load_is_dropped(restart, overlap, monkeypatch):
    restart().run(text(80), 1)
    began, go, read = threading.Event(), threading.Event(), loading.read_content
    monkeypatch.setattr(
        loading, "read_content", lambda path: (began.set(), go.wait(PATIENCE), read(path))[2]
    )
    driver = restart()
    with driver.paused():
        stream, waiting = driver.submit(text(9, 1), 12), driver.submit(text(80))
    driver.wait(stream)
    assert (began.is_set(), len(stream.ids), waiting.resume) == (True, 12, None)
    driver.engine.release(waiting.ticket)
    assert waiting.ended.wait(PATIENCE)
    go.set()
    driver.idle_status()
    assert driver.loop.cache._disk._load is None
    assert_from_disk(driver, text(80), 79)


def test_a_load_makes_room_first_and_holds_its_rows_once(restart, monkeypatch):
    config = WIDE | {"num_hidden_layers": 8, "max_position_embeddings": 600}
    restart(config=config).run(text(250), 1)
    driver = restart(config=config, memory_mb=7)
    driver.run(text(300, 1), 1)
    assert driver.idle_status().checkpoint_bytes == 4 << 20
    held, fill = [], layer_state.Rows.fill

    def spy(self, *buffers):
        rows = driver.loop.cache._disk._load._read.result()[0]
        host = sum(array.nbytes for array in rows.arrays.values())
        held.append(
            (driver.loop.cache._store.nbytes, host + driver.loop.cache._disk._load.cache.nbytes)
        )
        fill(self, *buffers)

    monkeypatch.setattr(layer_state.Rows, "fill", spy)
    assert driver.run(text(250), 1).resume.source == "disk"
    assert len(held) == 8
    assert all(stored == 0 and loaded <= 2 << 20 for stored, loaded in held)


def test_a_few_more_tokens_on_disk_are_not_worth_a_load(restart):
    restart().run(text(100), 1)
    driver = restart()
    assert_from_disk(driver, text(90), 89)
    assert driver.run(text(100), 1).resume.source == "memory"


@pytest.mark.parametrize("architecture", ["qwen3", "deepseek_v4"])
def test_8_bit_rows_are_smaller_close_and_never_served_as_lossless(restart, root, architecture):
    exact = restart(architecture, kv_disk_bits=8).run(text(100), 1)
    rounded = restart(architecture, kv_disk_bits=8).run(text(100), 1)
    assert rounded.resume.source == "disk"
    assert 1e-6 < abs(rounded.logprobs[0] - exact.logprobs[0]) < 0.1
    driver = restart(architecture)
    lossy_bytes = stored_bytes(root)
    assert driver.run(text(100), 1).resume.source == "none"
    ratio = lossy_bytes / (driver.idle_status().disk_bytes - lossy_bytes)
    assert ratio < (0.35 if architecture == "qwen3" else 1)


def test_the_key_covers_the_layout_and_the_dtype(root, tiny_model):
    def key(**options):
        runner = prepared(tiny_model(script=None, **options).path).runner
        opened = open_tier(runner, "model", "weights", Settings(kv_disk_dir=root))
        opened.close(())
        return opened.store.tree.key

    keys = [key(), key(dtype="float16"), key(config=WIDE)]
    assert key() == keys[0]
    assert len(set(keys)) == 3


def test_raising_the_results_revision_makes_stored_checkpoints_miss(restart, monkeypatch):
    restart().run(text(50), 1)
    monkeypatch.setattr(opening, "RESULTS_REVISION", opening.RESULTS_REVISION + 1)
    assert restart().run(text(50), 1).resume.source == "none"


def test_a_cache_of_an_unknown_kind_turns_the_tier_off(restart, root, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(layer_state, "KVCache", None)
    driver = restart()
    driver.assert_cold(driver.run(text(50), 2))
    assert driver.idle_status().disk_bytes == 0
    assert "off, because this model's KVCache cannot be stored" in caplog.text
