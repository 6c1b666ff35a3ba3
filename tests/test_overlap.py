"""Commands that overlap, or are killed, leave what some order of those commands would leave."""

import contextlib
import json
import os
import random
import re
import subprocess
import time
import urllib.error
from dataclasses import dataclass
from pathlib import Path

import pytest
from conftest import BINARY, Server, mkml, until, write_adapter
from services import S3

SEED = int(os.environ.get("PROPTEST_RNG_SEED", "1"))
ROUNDS = int(os.environ.get("MKML_TEST_ROUNDS", "12"))
QUICK = ["--no-profile", "--no-eval", "--stress-requests=1"]
# The status in which each command leaves a submission.
ENDS = {"deploy": "deployed", "submit": "deployed", "deactivate": "inactive", "teardown": "torndown"}


@dataclass
class Desk:
    store: str
    env: dict
    folder: Path

    def file(self, name, repo, **params):
        params = {"best_of": 1, "max_output_tokens": 2, "max_input_tokens": 256} | params
        path = self.folder / f"{name}.json"
        path.write_text(json.dumps({"model_repo": str(repo), "model_name": name, "generation_params": params}))
        return [path, "--id", name]

    def start(self, command, **options):
        return subprocess.Popen([BINARY, *map(str, command)], env=self.env, text=True, **options)

    def record(self, name):
        return json.loads(mkml("status", name, "--json", env=self.env).stdout)

    def has_weights(self, name):
        """Whether they are there, and pass their checksums."""
        inspect = self.start(
            ["inspect", f"{self.store}/{name}/weights"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        inspect.communicate()
        return inspect.returncode == 0

    def race(self, rng, commands):
        """Returns the commands that took effect. One may be killed on its way, and is then run again."""
        victim = rng.choice([None, *range(len(commands))])
        running = []
        for command in commands:
            running.append(self.start(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE))
            time.sleep(rng.choice([0, 0.01, 0.1]) * rng.random())
        if victim is not None:
            time.sleep(rng.choice([0.03, 0.3]) * rng.random())
            running[victim].kill()
            running[victim].communicate()
            running[victim] = self.start(commands[victim], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        logs = [process.communicate(timeout=200)[1] for process in running]
        for command, process, log in zip(commands, running, logs, strict=True):
            # Only a teardown may cost another command its success.
            assert process.returncode == 0 or re.search("torn ?down", log.splitlines()[-1]), (
                f"{command} of {commands}: {log}"
            )
        return [command for command, process in zip(commands, running, strict=True) if process.returncode == 0]


@pytest.fixture(params=["folder", "s3"])
def desk(request, tmp_path):
    with contextlib.ExitStack() as stack:
        store, env = str(tmp_path / "store"), dict(os.environ)
        if request.param == "s3":
            (tmp_path / "s3").mkdir()
            store, env = "s3://models/overlap", S3(tmp_path / "s3", stack).env
        settings = {"MKML_STORE": store, "MKML_CACHE": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
        yield Desk(store, env | settings | {"MKML_THREADS": "1", "MKML_KV_CACHE_SIZE": "16MB"}, tmp_path)


@contextlib.contextmanager
def base_server(desk, checkpoint):
    process = desk.start(
        ["deploy", *desk.file("base", checkpoint), "--port=0", "--max-loras=2"],
        stderr=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
    )
    try:
        records = until(
            lambda: [it for it in json.loads(mkml("status", "--json", env=desk.env).stdout) if it.get("servers")],
            "the base",
        )
        yield Server(process, f"listening on {records[0]['servers'][0]['url']}")
    finally:
        process.terminate()
        process.wait()


def serves(server, name):
    try:
        return json.loads(server.get(f"/v1/models/{name}"))["name"] == name
    except urllib.error.HTTPError as error:
        assert error.code == 404
        return False


def test_a_fine_tune_ends_whole_or_gone(desk, checkpoint):
    rng = random.Random(SEED)
    file = desk.file("a", write_adapter(desk.folder / "peft", checkpoint))
    choices = [["deploy", "a"], ["submit", *file, "--onto=base", *QUICK], ["deactivate", "a"], ["teardown", "a"]]
    with base_server(desk, checkpoint) as server:
        mkml(*choices[1], env=desk.env)
        status = "deployed"
        for _ in range(ROUNDS):
            commands = rng.choices(choices, weights=[2, 1, 1, 2], k=rng.choice([2, 3]))
            possible = {ENDS[command[0]] for command in desk.race(rng, commands)} or {status}
            status = desk.record("a")["status"]
            assert status in possible, commands
            assert serves(server, "a") == (status == "deployed"), commands
            assert desk.has_weights("a") == (status != "torndown"), commands
            assert ("a" in desk.record("base").get("fine_tunes", {})) == (status == "deployed"), commands


def test_shared_weights_last_as_long_as_a_submission_uses_them(desk, checkpoint):
    rng = random.Random(SEED)
    names = ["cool", "warm"]
    submits = [["submit", *desk.file(name, checkpoint, temperature=index), *QUICK] for index, name in enumerate(names)]
    for submit in submits:
        mkml(*submit, env=desk.env)
    for _ in range(ROUNDS):
        commands = rng.choices(submits + [["teardown", name] for name in names], k=3)
        desk.race(rng, commands)
        records = [desk.record(name) for name in names]
        assert {record["status"] for record in records} <= {"inactive", "torndown"}, commands
        kept = [record for record in records if record["status"] == "inactive"]
        holders = {(record.get("weights") or {}).get("of", record["submission_id"]) for record in kept}
        assert {name for name in names if desk.has_weights(name)} == holders, (commands, records)
