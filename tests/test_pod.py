"""A container's conditions, made with private namespaces."""

import os
import re
import subprocess

import pytest
from conftest import BINARY, ROOT, mkml, require, serving

MODEL = ROOT / "crates/mkml/tests/stored/v1/q4"
# Half a core and 64 MB, as cgroup v2 shows them in a container. Then nothing can be written, by a user who is not root.
CONFINE = """
mount -t tmpfs none /sys/fs/cgroup
(cd /sys/fs/cgroup; echo cpu memory > cgroup.controllers; echo 50000 100000 > cpu.max; echo 64000000 > memory.max)
echo 0::/ > /sys/fs/cgroup/membership
mount --bind /sys/fs/cgroup/membership /proc/$$/cgroup
mount -o remount,bind,ro /
exec unshare --map-user=65532 "$@"
"""


def unshared(*command):
    require(subprocess.run(["unshare", "--map-root-user", "true"]).returncode == 0, "user namespaces")
    return ["unshare", "--map-root-user", *command]


def within(script):
    return unshared("--mount", "sh", "-ec", script, "sh")


def test_it_serves_from_a_read_only_root_and_sizes_itself_from_the_cgroup():
    with serving(MODEL, through=within(CONFINE), env={"HOME": "/nonexistent"}) as server:
        assert (
            server.post("/v1/completions", prompt="a", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        )
    # A token's keys and values take 512 bytes, and the cache half of the memory.
    assert int(re.search(r"KV cache of (\d+) tokens", server.log)[1]) == pytest.approx(32e6 / 512, rel=0.01)
    assert re.search(r"\b1 thread", server.log), server.log


def test_the_variables_that_a_service_named_mkml_injects_are_not_taken_for_settings():
    address = "tcp://127.0.0.9:80"
    injected = {
        "MKML_PORT": address,
        "MKML_PORT_80_TCP": address,
        "MKML_SERVICE_HOST": "127.0.0.9",
        "MKML_SERVICE_PORT": "80",
    }
    # In a network of its own, so that the default port is free. It fails later, for want of a model.
    command = unshared("--net", BINARY, "serve", "./absent", "--host", "0.0.0.0")
    log = subprocess.run(command, env=os.environ | injected, capture_output=True, text=True).stderr
    assert "listening on http://0.0.0.0:8080" in log, log


def test_a_mount_point_is_refused_as_an_output_before_any_work(checkpoint, tmp_path):
    command = [*within(f'mount -t tmpfs none {tmp_path}; exec "$@"'), BINARY, "quantize", checkpoint, "--out", tmp_path]
    assert "mount point" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_missing_driver_is_named_with_its_remedy():
    if "libcuda.so" in subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, text=True).stdout:
        pytest.skip("this machine has NVIDIA's driver")
    error = mkml("selftest", "--device", "cuda", env={}, succeeds=False).stderr
    assert "libcuda.so.1 was not found" in error and "nvidia.com/gpu" in error
