"""Stores, votes and fine-tunes after a crash, a move or a full disk."""

import contextlib
import fcntl
import json
import os
import re
import resource
import shutil
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import BINARY, ROOT, mkml, require, serving, until, write_adapter
from test_overlap import QUICK, Desk, base_server, serves

CHAT = {"bot_name": "A", "user_name": "B", "generation_params": {"best_of": 1, "max_output_tokens": 4}}


@pytest.fixture
def desk(tmp_path):
    store = str(tmp_path / "store")
    return Desk(store, os.environ | {"MKML_STORE": store, "TMPDIR": str(tmp_path)}, tmp_path)


def arena(log, *flags, through=()):
    pair = ["--lora-modules", "a=random:1", "b=random:2"]
    return serving(ROOT / "models/tiny", "--random-weights", *pair, f"--battle-log={log}", *flags, through=through)


def battle(server):
    return server.post("/battle", **CHAT)["battle_id"]


def wins(log):
    rows = json.loads(mkml("leaderboard", log, "--json").stdout)
    return {row["submission_id"]: row["num_wins"] for row in rows if row["num_wins"]}


def test_the_earliest_vote_counts_whichever_replica_took_it(tmp_path):
    with arena(f"{tmp_path}/") as one, arena(f"{tmp_path}/") as other:
        expected = {}
        for first, second in [(one, other), (other, one), (other, one)]:
            battle_id = battle(one)
            winner = first.post("/vote", battle_id=battle_id, winner=0)["winner"]
            expected[winner] = expected.get(winner, 0) + 1
            second.post("/vote", battle_id=battle_id, winner=1)
        assert wins(tmp_path) == expected
    assert (tmp_path / "battle.key").stat().st_mode & 0o007 == 0


def test_replicas_take_each_others_battles_after_the_votes_are_archived(tmp_path):
    with arena(f"{tmp_path}/votes/") as older:
        battle(older)
        (tmp_path / "votes").rename(tmp_path / "archive")
        older.post("/vote", battle_id=battle(older), winner=0)
        with arena(f"{tmp_path}/votes/") as newer:
            assert newer.post("/vote", battle_id=battle(older), winner=0)["recorded"]


def test_a_refused_vote_and_a_damaged_line_cost_only_themselves(tmp_path):
    log = tmp_path / "votes.jsonl"
    with arena(log, through=["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"]) as server:
        server.post("/vote", battle_id=battle(server), winner=0)
        line_bytes = log.stat().st_size
        counted = 1
        # One of these leaves room for all of a line but its newline.
        for room in range(line_bytes - 4, line_bytes + 3):
            battle_id = battle(server)
            limit = (log.stat().st_size + room, resource.RLIM_INFINITY)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limit)
            with contextlib.suppress(urllib.error.HTTPError):
                counted += server.post("/vote", battle_id=battle_id, winner=0)["recorded"]
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        with log.open("ab") as file:
            file.write(bytes(300))
        server.post("/vote", battle_id=battle(server), winner=0)
    assert counted < 8 and sum(wins(log).values()) == counted + 1


def test_a_stalled_log_holds_up_nothing_but_votes(tmp_path):
    log = tmp_path / "votes.jsonl"
    with arena(log) as server, ThreadPoolExecutor(40) as pool:
        battles = [battle(server) for _ in range(40)]
        with log.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            votes = [pool.submit(server.post, "/vote", battle_id=battle_id, winner=0) for battle_id in battles]
            assert server.post("/chat", **CHAT)["candidates"] and not any(vote.done() for vote in votes)
        assert all(vote.result()["recorded"] for vote in votes)
    assert sum(wins(log).values()) == 40


def test_a_battle_is_a_request_of_both_models_and_two_blends_draw_apart(tmp_path):
    with arena(tmp_path / "votes.jsonl", "--blend=one=a:1,b:1", "--blend=other=a:1,b:1") as server:
        battle(server)
        counted = r'mkml_model_requests_total\{model_name="[ab]",route="/battle",status="200"\} 1\n'
        until(lambda: len(re.findall(counted, server.get("/metrics"))) == 2, "both models' counts")
        battles = [server.post("/battle", **CHAT, seed=seed, models=["one", "other"]) for seed in range(20)]
        assert {first == second for first, second in (it["replies"] for it in battles)} == {True, False}


def test_metrics_leave_idle_fine_tunes_out_and_an_odd_entry_hides_no_other(tmp_path):
    def entry(name, **more):
        return json.dumps({"lora_name": name, "lora_path": "random:1", **more})

    (tmp_path / "first.json").write_text(entry("first"), encoding="utf-16")
    (tmp_path / "loop").symlink_to("loop")
    for name in ["twin-1", "twin-2"]:
        (tmp_path / f"{name}.json").write_text(entry(name, submission_id="same"))
    with serving(ROOT / "models/tiny", "--random-weights", f"--lora-store={tmp_path}") as server:
        report = json.loads(server.get("/v1/lora_store"))
        assert "first" in report["loaded"] and len(report["loaded"]) == 2 and len(report["failed"]) == 1
        for index in range(200):
            (tmp_path / f"idle-{index}.json").write_text(entry(f"idle-{index}"))
        until(lambda: len(json.loads(server.get("/v1/lora_store"))["loaded"]) == 202, "the loads")
        server.post("/v1/completions", model="idle-150", prompt=[300], max_tokens=1)
        until(lambda: 'model_name="idle-150"' in server.get("/metrics"), "the series of the fine-tune in use")
        assert len(set(re.findall('model_name="(.*?)"', server.get("/metrics")))) == 1 + 32


def test_a_moved_store_serves_its_fine_tunes_and_rates_their_votes(desk, checkpoint):
    with base_server(desk, checkpoint) as server:
        file = desk.file("a", write_adapter(desk.folder / "peft", checkpoint))
        mkml("submit", *file, "--onto=base", *QUICK, env=desk.env)
        server.post("/vote", battle_id=battle(server), winner=0)
    desk.env["MKML_STORE"] = str(shutil.move(desk.store, desk.folder / "moved"))
    with base_server(desk, checkpoint) as server:
        assert serves(server, "a")
    rows = json.loads(mkml("leaderboard", "--onto=base", "--json", env=desk.env).stdout)
    assert {row["submission_id"]: row["num_battles"] for row in rows}["a"] == 1


def test_a_submit_mends_a_deletion_that_was_cut_short(desk, checkpoint):
    submit = ["submit", *desk.file("m", checkpoint), *QUICK]
    weights = desk.folder / "store/m/weights"
    mkml(*submit, env=desk.env)
    shutil.copytree(weights, desk.folder / "left", ignore=shutil.ignore_patterns("*.safetensors"))
    mkml("teardown", "m", env=desk.env)
    (desk.folder / "left").rename(weights)
    mkml(*submit, env=desk.env)
    assert desk.has_weights("m")


def test_teardown_works_on_a_full_disk(desk, checkpoint):
    unshare = ["unshare", "--map-root-user", "--mount"]
    require(subprocess.run([*unshare, "true"]).returncode == 0, "user namespaces")
    mkml("submit", *desk.file("m", checkpoint), *QUICK, env=desk.env)
    script = """mount -t tmpfs -o size=2m none "$1" && cp -r "$2"/. "$1" || exit 1
                head -c 2M /dev/zero > "$1/filler"; "$0" teardown m --store "$1" && "$0" status m --store "$1" --json"""
    full = desk.folder / "full"
    full.mkdir()
    command = [*unshare, "sh", "-c", script, BINARY, full, desk.store]
    done = subprocess.run(command, env=desk.env, capture_output=True, text=True)
    assert done.returncode == 0 and '"torndown"' in done.stdout, done.stderr


def test_no_child_outlives_a_killed_submit(desk, checkpoint):
    def children():
        commands = [path.read_bytes() for path in Path("/proc").glob("[0-9]*/cmdline")]
        return [command for command in commands if b"\0serve\0" in command and desk.store.encode() in command]

    submit = desk.start(
        ["submit", *desk.file("m", checkpoint), "--no-eval", "--stress-requests=10000"], stderr=subprocess.DEVNULL
    )
    until(lambda: children() or submit.poll(), "the server")
    assert submit.poll() is None
    submit.kill()
    submit.wait()
    until(lambda: not children(), "the server's end")


def test_a_patch_reads_a_leading_zero_as_octal(desk):
    patch = desk.folder / "patch.yaml"
    patch.write_text('volumes:\n  - name: certs\n    secret: {secretName: "0400", defaultMode: 0400}\n')
    flags = ["--dry-run", "--target=kubernetes", "--namespace=n", "--image=i:1", f"--patch={patch}"]
    objects = mkml("submit", *desk.file("m", "acme/model"), *flags, env=desk.env).stdout
    assert set(re.findall(r"defaultMode: (\S+)", objects)) == {"256"} and re.search("secretName: .0400.", objects)
