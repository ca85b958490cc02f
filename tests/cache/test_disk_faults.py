"""Whatever happens to the folder costs a miss and a log line, never an error or a wrong answer."""

import errno
import os
import shutil
from contextlib import closing

import pytest
import safetensors.numpy

from ds4.cache.disk import files, format, saving
from ds4.cache.identity import weights_identity
from ds4.model.source.find import find_model
from ds4.model.state.snapshot import Snapshots
from tests.support.disk import (
    flip_byte,
    stored_bytes,
    stored_files,
    stored_labels,
    stored_marks,
    stored_rows,
    useless_files,
)
from tests.support.driving import WIDE, Driver, text

MB = 1 << 20

FAT = WIDE | {"head_dim": 256}
"""8 KB for each token, so that a megabyte holds 127."""


def file_at(root, start):
    return next(path for path, label in stored_labels(root).items() if label.start == start)


def assert_tidy(driver, root):
    assert driver.idle_status().disk_bytes == stored_bytes(root)
    assert not useless_files(root)


def edit_weights(folder, keep_time):
    path = folder / "model.safetensors"
    before, data = path.stat(), bytearray(path.read_bytes())
    tensor = safetensors.numpy.load(bytes(data))["model.layers.0.self_attn.v_proj.weight"]
    start = data.index(tensor.tobytes())
    data[start : start + tensor.nbytes] = (-tensor).tobytes()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (not keep_time)))


DAMAGE = {
    "a flipped bit": lambda path: flip_byte(path, path.stat().st_size // 2),
    "a broken header": lambda path: flip_byte(path, 8),
    "cut off": lambda path: os.truncate(path, 3000),
    "deleted": lambda path: path.unlink(),
    "another's content": lambda path: shutil.copy(file_at(path.parents[1], 0), path),
}


@pytest.mark.parametrize(
    ("damage", "while_running"),
    [*((name, True) for name in DAMAGE), ("cut off", False), ("another's content", False)],
)
def test_a_damaged_file_costs_its_own_tokens_and_is_written_again(
    restart, root, caplog, damage, while_running
):
    driver = restart()
    for length in (40, 80, 120):
        driver.run(text(length), 1)
        driver.idle_status()
    driver = restart() if while_running else driver
    DAMAGE[damage](file_at(root, 40))
    driver = driver if while_running else restart()
    reply = driver.run(text(120), 1)
    assert (reply.resume.source, reply.resume.cached) == ("disk", 40)
    driver.assert_cold(reply)
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert_tidy(driver, root)
    assert stored_rows(root) == [(0, 40), (40, 120)]


def test_a_damaged_mark_falls_back_to_the_one_before(restart, root):
    restart("qwen3_5").run(text(120), 1, marks=(40,))
    driver = restart("qwen3_5")
    flip_byte(file_at(root, 119), -1)
    reply = driver.run(text(120), 1)
    assert reply.resume.cached == 40
    driver.assert_cold(reply)
    assert_tidy(driver, root)


def test_an_error_while_restoring_is_a_miss(restart, monkeypatch, caplog):
    restart().run(text(50), 1)
    monkeypatch.setattr(Snapshots, "restore", lambda *_: (1 / 0 for _ in "x"))
    assert restart().run(text(50), 1).resume.source == "none"
    assert "Cannot restore the checkpoint" in caplog.text


def test_a_full_disk_leaves_nothing_half_written(restart, root, monkeypatch, caplog):
    monkeypatch.setattr(saving, "PIECE_BYTES", 20000)
    driver, fdopen, room = restart("qwen3_5"), os.fdopen, iter([True, True, False])

    def fill_up(descriptor, mode):
        file = fdopen(descriptor, mode)
        if next(room, True):
            return file
        with file:
            file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files.os, "fdopen", fill_up)
    driver.run(text(100), 1)
    assert driver.idle_status().disk_bytes == 0
    assert stored_files(root) == []
    assert caplog.text.count("No space left on device") == 1
    driver.run(text(100), 1)
    assert_tidy(driver, root)
    assert stored_marks(root) == [99]


def test_a_folder_that_cannot_be_made_turns_the_tier_off(restart, root, caplog):
    root.write_text("mine")
    assert restart().run(text(50), 1).ids
    assert f"off, because {root} cannot be used" in caplog.text


def test_a_folder_deleted_under_a_server_is_written_again_in_full(restart, root):
    driver = restart()
    driver.run(text(50), 1)
    driver.idle_status()
    shutil.rmtree(root)
    driver.run(text(90), 1)
    assert_tidy(driver, root)
    assert stored_rows(root) == [(0, 90)]


def test_a_second_server_misses_until_the_first_has_gone(restart, root, caplog):
    first = restart()
    first.run(text(50), 1)
    first.idle_status()
    with closing(Driver(first.folder, kv_disk_dir=root, kv_cache_min_tokens=32)) as second:
        assert "off while another server" in caplog.text
        assert second.run(text(60), 1).resume.source == "none"
        assert second.idle_status().disk_bytes == 0
        first.close()
        second.run(text(70), 1)
        assert_tidy(second, root)
    assert stored_rows(root) == [(0, 50), (50, 70)]


def test_a_server_of_another_model_leaves_a_running_ones_files_alone(restart, root, tiny_model):
    first = restart(config=FAT)
    first.run(text(150), 1)
    first.idle_status()
    other = tiny_model("llama", script=None).path
    with closing(Driver(other, kv_disk_dir=root, kv_disk_space_mb=1, kv_cache_min_tokens=32)) as it:
        it.run(text(50), 1)
    assert stored_rows(root) == [(0, 50), (0, 150)]


def test_the_models_of_one_process_share_the_limit(restart, root, tiny_model):
    first = restart(config=FAT, kv_disk_space_mb=1)
    first.run(text(110), 1)
    first.idle_status()
    other = tiny_model("llama", script=None, config=FAT).path
    with closing(Driver(other, kv_disk_dir=root, kv_disk_space_mb=1, kv_cache_min_tokens=32)) as it:
        it.run(text(110), 1)
        it.idle_status()
        first.engine.post(lambda loop: loop.fit_budget())
        first.engine.post(lambda loop: loop.cache._disk.store.flush().result())
        assert first.idle_status().disk_bytes == stored_bytes(root) <= MB
        assert min(len(files.own_paths(folder)) for folder in files.key_folders(root)) > 5
    # The closed model's files now make way as any others do.
    first.run(text(110, 2), 1)
    assert_tidy(first, root)
    assert stored_bytes(root) <= MB
    assert restart(config=FAT).run(text(110, 2), 1).resume.cached == 109


def test_other_weights_under_the_same_name_miss(restart, model_copy):
    restart(model_copy).run(text(50), 1)
    assert restart(model_copy).run(text(50), 1).resume.source == "disk"
    edit_weights(model_copy, keep_time=True)
    driver = restart(model_copy)
    reply = driver.run(text(50), 3)
    assert reply.resume.source == "none"
    driver.assert_cold(reply)


def test_the_identity_follows_the_weights_time_and_config_but_not_the_name(model_copy):
    def identity():
        return weights_identity(find_model(str(model_copy), False))

    seen = [identity()]
    model_copy = model_copy.rename(model_copy.with_name("renamed"))
    assert identity() == seen[0]
    os.utime(model_copy / "model.safetensors", (1, 1))
    seen.append(identity())
    config = model_copy / "config.json"
    config.write_text(config.read_text().replace("10000.0", "20000.0"))
    assert len({*seen, identity()}) == 3


def test_orphans_go_at_once_and_files_of_others_never(restart, root, caplog):
    driver = restart()
    for length in (40, 80):
        driver.run(text(length), 1)
        driver.idle_status()
    driver.close()
    folder = file_at(root, 0).parent
    file_at(root, 0).rename(folder / f"{'0' * 32}.partial")
    (root / "model").mkdir()
    foreign = [
        folder / "notes.txt",
        root / "model.safetensors",
        root / "model" / f"{'1' * 32}.partial",
    ]
    for path in foreign:
        path.write_bytes(bytes(MB))
    foreign.append(folder / f"{'2' * 32}.safetensors")
    foreign[-1].symlink_to(foreign[0])
    assert restart(kv_disk_space_mb=1).idle_status().disk_bytes == 0
    assert {path for path in root.rglob("*") if path.is_file()} == set(foreign)
    assert "Deleting 2 damaged or orphaned files" in caplog.text


def test_other_versions_go_first_then_earlier_weights_then_the_least_used(
    restart, root, tiny_model, tmp_path, monkeypatch
):
    model = shutil.copytree(tiny_model(script=None, config=FAT).path, tmp_path / "mine")

    def write(folder, seed):
        before, driver = set(stored_files(root)), restart(folder, kv_disk_space_mb=2)
        driver.run(text(60, seed), 1)
        assert driver.idle_status().disk_bytes == stored_bytes(root) <= 2 * MB
        return set(stored_files(root)) - before

    other_model = write(tiny_model(script=None, config=FAT).path, 1)
    earlier_weights = write(model, 2)
    edit_weights(model, keep_time=False)
    own = write(model, 3)
    with monkeypatch.context() as patch:
        patch.setattr(format, "VERSION", "2")
        label = format.Label("mine", "0" * 32, 0, format.as_tokens(range(120_000)), 0, True)
        later_version = files.file_path(next(iter(own)).parent, label)
        later_version.write_bytes(format.encode(label, [], {}))
    queue = [{later_version}, earlier_weights, other_model, own]
    for seed in (4, 5, 6):
        assert all(path.exists() for group in queue[1:] for path in group)
        write(model, seed)
        assert not all(path.exists() for path in queue.pop(0))
    assert all(path.exists() for path in own)


def test_eviction_shortens_the_least_used_conversation_from_its_end(restart, root):
    driver = restart(config=FAT, kv_disk_space_mb=1)
    for seed in (1, 2):
        driver.run(text(55, seed), 1)
        driver.idle_status()
    assert restart(config=FAT, kv_disk_space_mb=1).run(text(55, 1), 1).resume.source == "disk"
    driver = restart(config=FAT, kv_disk_space_mb=1)
    driver.run(text(33, 3), 1)
    assert_tidy(driver, root)
    assert stored_bytes(root) <= MB
    driver = restart(config=FAT)
    cached = [driver.run(text(55, seed), 1).resume.cached for seed in (1, 2)]
    assert 32 <= cached[1] < cached[0] == 54


@pytest.mark.parametrize(("architecture", "least"), [("qwen3", 110), ("qwen3_5", 60)])
def test_a_conversation_larger_than_the_space_keeps_its_start(restart, root, architecture, least):
    driver = restart(architecture, FAT, kv_disk_space_mb=1)
    driver.run(text(160), 1, marks=(60,))
    assert_tidy(driver, root)
    assert stored_bytes(root) <= MB
    assert least <= restart(architecture, FAT).run(text(160), 1).resume.cached < 128
