"""The wheel that scripts/test builds, in a fresh virtual environment outside the checkout."""

import json
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT, TARGET, mkml


@pytest.fixture(scope="module")
def wheel():
    (wheel,) = (TARGET / "test-wheel").glob("mkml-*.whl")
    return wheel


@pytest.fixture(scope="module")
def prefix(wheel, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    install(prefix, wheel)
    yield prefix
    shutil.rmtree(prefix)


def install(prefix, *arguments):
    subprocess.run([prefix / "bin/pip", "install", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def generate(binary, checkpoint, folder, *flags, **env):
    """With a cache of its own, and no variable that could lead to NVRTC."""
    flags = [*flags, "--prompt=Once", "--max-tokens=2", "--best-of=2", "--seed=1", "--ignore-eos", "--json"]
    env["HOME"] = str(folder)
    return subprocess.run([binary, "generate", checkpoint, *flags], cwd=folder, env=env, capture_output=True, text=True)


def tokens(result):
    assert result.returncode == 0, result.stderr
    return [candidate["token_ids"] for candidate in json.loads(result.stdout)["candidates"]]


def test_it_has_the_version_the_notices_and_a_binary_that_runs_on_the_cpu(wheel, prefix, checkpoint, tmp_path):
    version = subprocess.run([prefix / "bin/mkml", "--version"], capture_output=True, text=True).stdout
    assert version == mkml("--version").stdout and version.split()[1] == wheel.name.split("-")[1]
    shipped = {path.name: path.read_bytes() for path in prefix.glob("lib/*/site-packages/mkml-*/licenses/*")}
    assert shipped == {
        name: (ROOT / name).read_bytes() for name in ("LICENSE-APACHE", "LICENSE-MIT", "THIRD-PARTY-NOTICES")
    }
    assert list(map(len, tokens(generate(prefix / "bin/mkml", checkpoint, tmp_path, "--device=cpu")))) == [2, 2]


def test_the_binary_finds_nvrtc_in_its_environment_with_no_variable(wheel, prefix, checkpoint, tmp_path):
    mkml("quantize", checkpoint, "--out", model := tmp_path / "model")
    # As pipx and uv put it on PATH.
    (link := tmp_path / "mkml").symlink_to(prefix / "bin/mkml")

    def on_the_gpu():
        driver = str(TARGET.resolve() / "gpusim/lib")
        return generate(link, model, tmp_path, "--device=cuda", "--no-autotune", LD_LIBRARY_PATH=driver)

    # This release does not look beside itself for its second library.
    install(prefix, "nvidia-cuda-nvrtc==13.0.88")
    first = on_the_gpu()
    install(prefix, f"{wheel}[cuda]")
    second = on_the_gpu()
    assert tokens(first) == tokens(second) and "NVRTC 13.0" in first.stderr and "NVRTC 12." in second.stderr
