"""Tests of the built binary against real clients and references. scripts/test runs them."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import numpy
import pytest
import safetensors.numpy

pytest.register_assert_rewrite("cluster")
ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARY = os.environ.get("MKML_BINARY", str(TARGET / "debug/mkml"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No test may find the developer's own cloud or cluster.
for name in [name for name in os.environ if name.startswith(("AWS_", "KUBE"))]:
    del os.environ[name]
os.environ["NO_PROXY"] = ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"]))
os.environ |= {"MKML_CACHE": str(TARGET / "tmp"), "MKML_DEVICE": "cpu", "KUBECONFIG": os.devnull}
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MKML_STORE"] = str(TARGET / "tmp/store")


def require(is_present, what):
    if not is_present:
        (pytest.fail if os.environ.get("MKML_REQUIRE_ALL") else pytest.skip)(f"needs {what}, which .ci/run installs")


def two_conversations(folder):
    """The flag for two of the built-in ones. A trained model takes a minute over all of them."""
    built_in = (ROOT / "crates/pipeline/src/conversations.jsonl").read_text().splitlines(keepends=True)
    (folder / "chats.jsonl").write_text("".join(built_in[:2]))
    return f"--conversations={folder / 'chats.jsonl'}"


class Server:
    def __init__(self, process, log):
        self.process, self.log, self.url = process, log, log.split("listening on ")[1].split()[0]

    def get(self, route):
        return urllib.request.urlopen(self.url + route).read().decode()

    def post(self, route, **body):
        return json.load(urllib.request.urlopen(self.url + route, json.dumps(body).encode()))


@contextlib.contextmanager
def serving(*arguments, env=None, through=()):
    command = [*through, BINARY, "serve", "--port=0", *arguments]
    process = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
    try:
        log = []
        while not log or not log[-1].endswith(" ready\n"):
            log.append(process.stderr.readline())
            assert log[-1], "".join(log)
        threading.Thread(target=process.stderr.read, daemon=True).start()
        yield Server(process, "".join(log))
    finally:
        process.kill()
        process.wait()


def mkml(*arguments, env=None, succeeds=True):
    result = subprocess.run([BINARY, *map(str, arguments)], env=env, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds and "panicked" not in result.stderr, result.stdout + result.stderr
    return result


def until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        with contextlib.suppress(OSError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


def write_adapter(folder, checkpoint):
    """A PEFT adapter of the `checkpoint` fixture."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(checkpoint)}))
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    noise = numpy.random.default_rng(0).normal(0, 0.02, (2, 256)).astype(numpy.float32)
    factors = {name.format("A"): noise[0].reshape(2, 128), name.format("B"): noise[1].reshape(128, 2)}
    safetensors.numpy.save_file(factors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny generated one, in which a token is a byte."""
    folder = tmp_path_factory.mktemp("checkpoint") / "tiny"
    subprocess.run([sys.executable, ROOT / "scripts/make-checkpoint", ROOT / "models/tiny", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def smol():
    with serving(SMOL, "--profile=s0") as server:
        yield server


@pytest.fixture
def torch():
    require(importlib.util.find_spec("torch"), "torch")
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch
