"""The copy kernels on the way to disk and back."""

from contextlib import closing

import pytest

from tests.support.driving import Driver, text


@pytest.mark.parametrize(
    ("bits", "kernels"), [(None, {"copy_rows"}), (8, {"pack_8bit", "restore_8bit"})]
)
def test_a_restart_matches_plain_ops(tiny_model, as_on_a_mac, tmp_path, bits, kernels):
    folder, backend = tiny_model("qwen3", script=None).path, as_on_a_mac()

    def after_a_restart(choice):
        disk = {"kv_disk_dir": tmp_path / choice, "kv_cache_min_tokens": 1, "kv_disk_bits": bits}
        launched = set()
        for _ in range(2):
            with closing(Driver(folder, kernels=choice, **disk)) as driver:
                backend.launches.clear()
                reply = driver.run(text(30), 2)
            launched.update(backend.launches)
        assert reply.resume.source == "disk"
        return reply.logprobs, launched

    (expected, _), (logprobs, launched) = after_a_restart("off"), after_a_restart("auto")
    assert kernels <= launched
    assert logprobs == pytest.approx(expected, abs=1e-3)
