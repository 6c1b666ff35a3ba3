"""Tests of the built binary against real clients and references. scripts/test runs them."""

import contextlib
import json
import os
import subprocess
import threading
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARY = os.environ.get("MKML_BINARY", str(TARGET / "debug/mkml"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

os.environ["NO_PROXY"] = ",".join(filter(None, [os.environ.get("NO_PROXY"), "127.0.0.1"]))
os.environ |= {"MKML_CACHE": str(TARGET / "tmp"), "MKML_DEVICE": "cpu"}


def require(is_present, what):
    if not is_present:
        (pytest.fail if os.environ.get("MKML_REQUIRE_ALL") else pytest.skip)(f"needs {what}, which .ci/run installs")


class Server:
    def __init__(self, url):
        self.url = url

    def get(self, route):
        return urllib.request.urlopen(self.url + route).read().decode()

    def post(self, route, **body):
        return json.load(urllib.request.urlopen(self.url + route, json.dumps(body).encode()))


@contextlib.contextmanager
def serving(*arguments):
    process = subprocess.Popen([BINARY, "serve", "--port=0", *arguments], stderr=subprocess.PIPE, text=True)
    try:
        log = []
        while not log or not log[-1].endswith(" ready\n"):
            log.append(process.stderr.readline())
            assert log[-1], "".join(log)
        threading.Thread(target=process.stderr.read, daemon=True).start()
        yield Server(log[0].split()[-1])
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def smol():
    with serving(SMOL, "--profile=s0") as server:
        yield server
