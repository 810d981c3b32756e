"""How the GPU check runs its sections. Its rehearsal, --device cpu, runs the real ones."""

import json
import signal
import sys
import time

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import workloads
from benchmarks.gpu import __main__ as check, checks, section, speeds, support
from headlab.errors import UserError
from headlab.model import count_parameters
from tests.helpers import fake_cards, run_main

# It reports a figure, and then ends as its section's name says.
STAND_IN = """
import json, pathlib, subprocess, sys, time
name, _, folder = sys.argv[1:4]
figure = {"name": name, "value": 1234.5, "unit": "", "source": "measured"}
pathlib.Path(folder, "figures.jsonl").write_text(json.dumps(figure) + '\\n{"half a li')
if name == "kinds":
    sys.exit("it broke")
if name == "training":
    subprocess.run(["sh", "-c", "while :; do echo >> $BEAT; sleep 0.05; done"])
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return lambda *flags: run_main(check, monkeypatch, capsys, "--out", tmp_path / "out", *flags)


def test_a_failure_and_a_time_limit_keep_all_the_rest(run, tmp_path, monkeypatch):
    monkeypatch.setattr(check.Section, "program", lambda *_: [sys.executable, "-c", STAND_IN])
    monkeypatch.setenv("BEAT", str(tmp_path / "beat"))
    with pytest.raises(SystemExit, match="Not passed: kinds, training"):
        run("--device", "cpu", "--seconds", 3)
    found = json.loads((tmp_path / "out/gpu-check.json").read_text())["sections"]
    expected = dict.fromkeys(check.TITLES, "passed") | {
        "kinds": "failed",
        "training": "out of time",
    }
    assert {name: result["status"] for name, result in found.items()} == expected
    page = (tmp_path / "out/gpu-check.md").read_text()
    assert page.count("1,234") == len(expected) and "it broke" in page and "no GPU's" in page
    beats = (tmp_path / "beat").read_text()
    time.sleep(0.2)
    assert (tmp_path / "beat").read_text() == beats  # the section's own child has ended too


def test_on_a_card_timed_sections_run_alone_and_each_is_saved_first(run, tmp_path, monkeypatch):
    stages, began = [], time.monotonic()

    def run_stage(names, warm_ups, device, deadline):
        saved = json.loads((tmp_path / "out/gpu-check.json").read_text())["sections"]
        done = {name for name, result in saved.items() if result["status"] == "passed"}
        assert done == {name for earlier, _ in stages for name in earlier}
        assert deadline < began + 8 * 60
        stages.append((names, warm_ups))
        return [(n, {"status": "passed", "seconds": 0, "figures": [], "log": []}) for n in names]

    monkeypatch.setattr(check.Section, "program", lambda *_: ["true"])
    monkeypatch.setattr(check, "run_stage", run_stage)
    assert "no GPU's" not in run()
    assert [name for names, _ in stages for name in names] == [s.__name__ for s in section.SECTIONS]
    assert stages[1][1] == check.TIMED
    assert stages[2:] == [([name], []) for name in check.TIMED]


def test_a_t4_passes_with_the_timed_sections_skipped_by_name(run, monkeypatch):
    fake_cards(monkeypatch, 1, major=7)
    monkeypatch.setattr(check, "probe", section.lacking)
    stand_in = STAND_IN.replace('"kinds"', '"decoding"')  # only sections to be skipped would fail
    monkeypatch.setattr(check.Section, "program", lambda *_: [sys.executable, "-c", stand_in])
    printed = run("--seconds", 30)
    for name, title in check.TITLES.items():
        assert f"## {title}\n\n{'Skipped' if name in check.TIMED else 'Passed'}" in printed
    assert printed.count("bf16 and flash attention") == len(check.TIMED)


@pytest.mark.slow
def test_without_a_gpu_it_says_so(run, tmp_path):
    with pytest.raises(UserError, match=r"no CUDA GPU.*--device cpu"):
        run()
    assert not (tmp_path / "out").exists()


def test_a_missing_package_is_named_and_the_rest_is_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "find_spec", lambda name: name not in ("pytest", "transformers"))
    monkeypatch.setenv("HEADLAB_CC", "none")
    setup = support.Setup("cpu", tmp_path)
    assert list(checks.tests(setup)) == [("pytest", "not installed", "", "not measured")]
    *_, ratio, absent = speeds.kv_heads(setup)
    assert ratio.name.startswith("MQA over MHA") and absent[:2] == ("transformers", "not installed")


def test_the_unfused_kernel_fails_its_section(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "LAYOUTS", ["mqa"])
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(SystemExit, match="mqa, fp32, training"):
        list(checks.kernels(support.Setup("cpu", tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "published"),
    [(speeds.GPT2, 124_439_808), (speeds.SMOLLM2, 134_515_008), (speeds.BILLION, 1_235_814_400)],
)
def test_both_sides_have_the_published_models_size(config, published):
    with torch.device("meta"):
        assert workloads.transformers_model(config).num_parameters() == published
    assert count_parameters(config) == published
