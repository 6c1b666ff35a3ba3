"""scripts/gpu-report, rehearsed on a tiny shape with the simulated H100, and with torch on the CPU."""

import importlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from conftest import BINARY, ROOT, serving

OPTIMIZATIONS = ["wgmma", "run-ahead", "kernel-overlap", "prefetch", "evict-first", "deep-stages"]


def rehearse(out, part, status=0, **settings):
    tiny = ROOT / "models/tiny"
    env = os.environ | {
        "REHEARSAL": "1",
        "SHAPE": str(tiny),
        "REWARD_SHAPE": str(ROOT / "models/tiny-gpt2"),
        "DRAFT_SHAPE": str(tiny),
        "CALIBRATION": str(tiny / "config.json"),
        "BATCH_SIZES": "1",
        "QUICK": "1",
        "MINUTES": "100",
        "PYTHON": sys.executable,
        "KERNEL_CACHE": os.environ["MKML_CACHE"],
        "GPUSIM_DEVICE": "h100",
        "MKML_MAX_NUM_BATCHED_TOKENS": "16",
        "MKML_STEP_TIMEOUT": "3600",
        **settings,
    }
    command = [ROOT / "scripts/with-gpusim", ROOT / "scripts/gpu-report", BINARY, out, f"--part={part}"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stderr + result.stdout
    report = (out / "report.md").read_text()
    assert report.startswith("# mkml on NVIDIA H100 (simulated)") and report in result.stdout
    assert sorted(path.name for path in out.iterdir()) == ["report.md", "results.tar.gz"]
    return report


def rows(report, heading):
    """A table's rows by their labels."""
    section = report.split(f"## {heading}\n")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")][1:]
    return {cells[0]: cells[1:] for line in lines if (cells := [cell.strip() for cell in line.split("|")[1:-1]])}


def assert_measured(report, heading, labels, columns=None):
    table = rows(report, heading)
    assert set(labels) <= set(table), report
    for label, cells in table.items():
        for cell in cells[:columns]:
            assert float(cell.removeprefix("over ").removeprefix("under ")) > 0, f"{heading}, {label}: {cells}"


def unfinished(report):
    return {name: cells[0] for name, cells in rows(report, "Stages").items() if cells[0] != "finished"}


@pytest.mark.usefixtures("torch")
def test_the_first_part_runs_the_main_job_on_a_tuned_card(tmp_path):
    report = rehearse(tmp_path, 1)
    assert unfinished(report) == {} and " checks, 0 failed" in report and "dropped" not in report
    assert_measured(report, "Trained weights", ["q4", "s0"])
    assert_measured(report, "Workloads", ["q4, 32 in, 4 out"], columns=3)
    assert_measured(report, "q4's latencies", ["1", "2"])
    assert_measured(report, "Predictions", ["q4, 1 clients"])
    without = [f"q4 against q4 without {name}" for name in OPTIMIZATIONS]
    assert_measured(report, "Comparisons", ["q4 against PyTorch's GEMMs alone", *without])


@pytest.mark.usefixtures("torch")
def test_the_later_parts_add_their_figures_to_one_report(tmp_path):
    with serving(ROOT / "models/tiny", "--random-weights") as server:
        rehearse(tmp_path, 2, PEER_URL=server.url, MKML_NO_AUTOTUNE="1")
    report = rehearse(tmp_path, 3, MKML_NO_AUTOTUNE="1", STAGES="(?!sanitizer).*")
    assert unfinished(report) == {}
    workloads = ["q4, as MKML ran it", "q4, with a GPT-2 reward model", "s0, 32 in, 4 out", "q4, 64 in, 5 out"]
    assert_measured(report, "Workloads", workloads, columns=3)
    assert_measured(report, "Workloads", ["q4, with a drafter whose acceptance is forced to 0.52"], columns=3)
    assert_measured(report, "Predictions", ["q4-drafts, 1 clients"])
    peers = ["q4 against PyTorch's whole requests", "q4 against the server at PEER_URL"]
    assert_measured(report, "Comparisons", [*peers, "s0 against s0 without second passes"])
    assert_measured(report, "Fine-tunes", ["2 clients"])
    assert_measured(report, "The prompt cache", ["1 clients"])
    assert_measured(report, "Floors", ["q4", "s0"])
    assert_measured(report, "Kernels", [])
    assert "| multiply gate_up q4" in report
    with tarfile.open(tmp_path / "results.tar.gz") as archive:
        assert b"encoded layers.3.down" in archive.extractfile("results/quantize-s0.log").read()
        assert b'"reward_model": true' in archive.extractfile("results/q4-published.out").read()


def test_a_stage_that_fails_shows_its_log_and_leaves_its_figures_missing(tmp_path):
    report = rehearse(tmp_path, 1, status=1, STAGES="q4", GPUSIM_MEMORY="100000")
    assert unfinished(report) == {"q4": "FAILED"} and "does not fit on the GPU" in report
    with pytest.raises(ValueError, match="missing"):
        assert_measured(report, "Workloads", ["q4, 32 in, 4 out"], columns=3)


def test_each_parts_allowances_add_up_to_less_than_eight_minutes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benches")
    stages = importlib.import_module("gpu_stages")
    results = stages.Results(tmp_path, tmp_path / "results", "")
    for part in stages.parts(stages.Settings.from_environment(Path(BINARY)), results, tmp_path):
        assert sum(max(stage.seconds for stage in together) for together in part) < 470
