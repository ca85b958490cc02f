import json

import pytest

from ds4.cli.main import main
from ds4.kernels.metal.step_check import StepCheck

WRONG_SAMPLER = "s + gumbel", "s - gumbel"


@pytest.fixture(autouse=True)
def _log_level_put_back(caplog):
    caplog.set_level("WARNING", "ds4")


@pytest.fixture
def doctor(tiny_model, capsys):
    def run(*flags):
        main(["doctor", "--model", str(tiny_model().path), *flags])
        return capsys.readouterr().out

    return run


def outcomes(report, kernel):
    return {each["outcome"] for each in json.loads(report)["verdicts"] if each["kernel"] == kernel}


def test_the_report_as_json(doctor, as_on_a_mac, tiny_model):
    as_on_a_mac()
    report = json.loads(doctor("--json", "--memory-mb", "500"))
    assert report["format"] == 1
    assert {"processor", "system", "mlx"} <= set(report["machine"])
    assert report["model"]["architecture"] == "qwen3"
    memory = report["memory_bytes"]
    assert 0 < memory["weights"] < memory["budget"] == 500 * 2**20 < memory["total"]
    stops = {stop["text"]: stop["id"] for stop in report["stop_ids"]}
    assert stops["<|im_end|>"] == tiny_model().token("<|im_end|>")
    assert report["kernels"] == "Metal"
    assert {(each["kernel"], each["outcome"], each["ratio"]) for each in report["verdicts"]} == {
        (kernel, "kept", 2.0)
        for kernel in (
            "attend",
            "sample",
            "pack",
            "restore",
            "pack_8bit",
            "restore_8bit",
            "add_norm",
            "decode_step",
            "attention_prologue",
        )
    }


def test_the_report_as_text(doctor, as_on_a_mac):
    as_on_a_mac(*WRONG_SAMPLER)
    lines = [" ".join(line.split()) for line in doctor().splitlines()]
    assert {"Machine", "Model", "Memory", "Stop ids", "Kernels: Metal"} <= set(lines)
    assert "attend float32, 4/2 heads of 32 kept 2.00x stock speed" in lines
    assert any(line.startswith("sample float32") and line.endswith("wrong") for line in lines)
    assert any(line.startswith("sample (float32") and "off by" in line for line in lines)


def test_a_kernel_that_slows_the_whole_step_is_shown_dropped(doctor, as_on_a_mac, monkeypatch):
    def ratio(_check, cases, _streams):
        return 0.9 if any(case.kernel == "add_norm" for case in cases) else 1.2

    as_on_a_mac()
    monkeypatch.setattr(StepCheck, "_ratio", ratio)
    report = doctor("--json")
    assert outcomes(report, "add_norm") == {"slower"}
    step = json.loads(report)["verdicts"][-1]
    assert (step["kernel"], step["outcome"], step["ratio"]) == ("decode_step", "kept", 1.2)
    assert step["dropped"] == {"add_norm (float32, rows of 64)": "slower"}
    text = " ".join(doctor().split())
    assert "kept 1.20x stock speed" in text
    assert "add_norm (float32, rows of 64): in the whole decode step" in text


def test_recheck_gives_a_dropped_kernel_another_chance(doctor, as_on_a_mac):
    as_on_a_mac(*WRONG_SAMPLER)
    doctor()
    as_on_a_mac()
    assert outcomes(doctor("--json"), "sample") == {"wrong"}
    assert outcomes(doctor("--json", "--recheck"), "sample") == {"kept"}


def test_with_kernels_off_nothing_is_checked(doctor, as_on_a_mac):
    backend = as_on_a_mac()
    assert json.loads(doctor("--json", "--kernels", "off"))["verdicts"] == []
    assert not backend.launches


def test_a_missing_model_is_one_line(tmp_path):
    with pytest.raises(SystemExit, match=r"^ds4: .*absent"):
        main(["doctor", "--model", str(tmp_path / "absent")])


def test_recheck_with_an_unusable_cache_folder_is_one_line(doctor, cache_folder):
    cache_folder.write_text("a file, not a folder")
    with pytest.raises(SystemExit, match=r"^ds4: cannot forget"):
        doctor("--recheck")
