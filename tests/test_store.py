"""Weights and records in S3, and the local target."""

import contextlib
import json
import os
import shutil
import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import ROOT, SMOL, mkml, serving, two_conversations, until
from services import S3, SECRET_KEY

STORED = ROOT / "crates/mkml/tests/stored/v1"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield S3(tmp_path_factory.mktemp("s3"), stack)


@pytest.fixture
def env(s3, tmp_path):
    return s3.env | {"MKML_CACHE": str(tmp_path)}


def inspect(model, env):
    summary = json.loads(mkml("inspect", model, "--json", env=env).stdout)
    return summary | {"folder": None}


@contextlib.contextmanager
def cutting(port, every, stalls=False):
    """A way to `port` that drops or stalls a connection once it has carried `every` bytes either way, a few times."""
    cuts = []

    def carry(source, sink):
        carried = 0
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                carried += len(chunk)
                if carried > every and len(cuts) < 3:
                    cuts.append(carried)
                    while stalls and source.recv(1 << 16):
                        pass
                    break
                sink.sendall(chunk)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def handle(client, *_):
        with socket.create_connection(("127.0.0.1", port)) as server:
            threading.Thread(target=carry, args=(client, server), daemon=True).start()
            carry(server, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}"}
        finally:
            proxy.shutdown()
    assert len(cuts) == 3


def test_a_prefix_is_its_own_and_only_an_earlier_output_is_replaced(s3, env, checkpoint):
    for prefix, profile in [("m-2", "s0"), ("m", "q4")]:
        mkml("quantize", checkpoint, "--profile", profile, "--out", f"s3://models/{prefix}", env=env)
    neighbour = s3.keys("m-2/")
    assert "already quantized" in mkml("quantize", checkpoint, "--out", "s3://models/m/", env=env).stderr
    assert inspect("s3://models/m", env) == inspect(checkpoint, env)
    assert "--force" in mkml("upload", STORED / "s0", "s3://models/m", env=env, succeeds=False).stderr
    mkml("upload", STORED / "s0", "s3://models/m", "--force", env=env)
    assert s3.keys("m/") == sorted(path.name for path in (STORED / "s0").iterdir()) and s3.keys("m-2/") == neighbour
    with serving("s3://models/m", env=env) as server:
        assert (
            server.post("/v1/completions", prompt="a", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        )

    s3.write("theirs/notes.txt", b"mine")
    assert "notes.txt" in mkml("upload", STORED / "s0", "s3://models/theirs", "--force", env=env, succeeds=False).stderr


def test_what_is_unfinished_damaged_or_forbidden_is_refused_by_name(s3, env):
    def refusal(model="s3://models/hurt", **changes):
        error = mkml("serve", model, "--port=0", env=env | changes, succeeds=False).stderr
        assert SECRET_KEY not in error and "INFO ready" not in error
        return error

    mkml("upload", STORED / "q4", "s3://models/hurt", env=env)
    assert "403" in refusal(AWS_SECRET_ACCESS_KEY=SECRET_KEY + "?") and "s3://nowhere/m" in refusal("s3://nowhere/m")
    key = "hurt/flywheel_model.1.safetensors"
    s3.write(key, s3.read(key)[:-1] + b"?")
    assert f"s3://models/{key} is damaged" in refusal()
    s3.client.delete_object(Bucket="models", Key=key)
    assert f"s3://models/{key} is missing" in refusal()
    s3.client.delete_object(Bucket="models", Key="hurt/flywheel.json")
    assert "has no flywheel.json" in refusal()


def test_an_adapter_goes_from_a_prefix_to_a_prefix_without_its_bases_shards(s3, env):
    stored, base, out = STORED.parent / "adapter-v1", "s3://models/shared", "s3://models/tuned"

    def make(source="s3://models/peft", *flags, out=out, succeeds=True):
        return mkml("quantize", source, "--onto", base, "--out", out, *flags, env=env, succeeds=succeeds).stderr

    mkml("upload", STORED.parent / "v2/s0", base, env=env)
    s3.client.delete_object(Bucket="models", Key="shared/flywheel_model.0.safetensors")
    for path in (stored / "peft").iterdir():
        s3.write(f"peft/{path.name}", path.read_bytes())
    make()
    assert s3.keys("tuned/") == sorted(path.name for path in (stored / "adapter").iterdir())
    assert inspect(out, env) == inspect(stored / "adapter", env)
    s3.write("tuned/notes.txt", b"mine")
    assert "already an adapter" in make()
    assert "--lora-modules" in mkml("serve", out, "--port=0", env=env, succeeds=False).stderr

    assert "--force" in make(stored / "peft", succeeds=False)
    mkml("upload", stored / "adapter", out, "--force", env=env)
    assert s3.read("tuned/notes.txt") == b"mine"
    for theirs in (base, "s3://models/peft"):
        assert "refusing to write" in make(out, "--force", out=theirs, succeeds=False)
    assert "refusing to write" in mkml("upload", STORED / "s0", out, "--force", env=env, succeeds=False).stderr

    key = "tuned/flywheel_adapter.safetensors"
    s3.write(key, s3.read(key)[:-1] + b"?")
    assert f"s3://models/{key} is damaged" in mkml("inspect", out, env=env, succeeds=False).stderr
    s3.client.delete_object(Bucket="models", Key="tuned/adapter.json")
    assert "has no adapter.json" in mkml("inspect", out, env=env, succeeds=False).stderr
    make()
    assert inspect(out, env)["max_rank"] == 2


def test_transfers_go_in_parts_and_outlast_cut_connections(s3, env):
    folder = json.loads(mkml("quantize", SMOL, "--profile=s0", "--json").stdout)["folder"]
    with cutting(s3.port, 5_000_000) as flaky:
        mkml("upload", folder, "s3://models/large", env=env | flaky)
    shard = s3.client.head_object(Bucket="models", Key="large/flywheel_model.0.safetensors")
    manifest = s3.client.head_object(Bucket="models", Key="large/flywheel.json")
    assert int(shard["ETag"].strip('"').split("-")[1]) > 4 and manifest["LastModified"] >= shard["LastModified"]
    with cutting(s3.port, 5_000_000) as flaky:
        assert inspect("s3://models/large", env | flaky) == inspect(folder, env)


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_stalled_part_is_moved_again(s3, env, in_parts):
    folder = STORED / "s0"
    if in_parts:
        folder = json.loads(mkml("quantize", SMOL, "--profile=s0", "--json").stdout)["folder"]
    url, every = f"s3://models/stalled-{in_parts}", 5_000_000 if in_parts else 20_000
    # A new seaweedfs is slow to take its first writes, which would set the pace.
    mkml("upload", STORED / "s0", f"{url}-first", env=env)
    env |= {"AWS_READ_TIMEOUT": "2s"}
    with cutting(s3.port, every, stalls=True) as stalling:
        assert "had no answer" in mkml("upload", folder, url, env=env | stalling).stderr
    with cutting(s3.port, every, stalls=True) as stalling:
        assert inspect(url, env | stalling) == inspect(folder, env)
    assert "AWS_READ_TIMEOUT" in mkml("inspect", url, env=env | {"AWS_READ_TIMEOUT": "soon"}, succeeds=False).stderr


def test_a_checkpoint_in_s3_is_quantized_and_a_changed_one_is_a_new_version(s3, env, checkpoint, tmp_path):
    url, file = "s3://models/runs/tiny", tmp_path / "submission.json"
    assert "has no config.json" in mkml("quantize", url, env=env, succeeds=False).stderr
    for path in checkpoint.iterdir():
        s3.write(f"runs/tiny/{path.name}", path.read_bytes())
    s3.write("runs/tiny/optimizer.bin", b"large")
    remote, local = (
        Path(json.loads(mkml("quantize", at, "--json", env=env).stdout)["folder"]) for at in (url, checkpoint)
    )
    remote, local = (json.loads((folder / "flywheel.json").read_text()) for folder in (remote, local))
    assert remote["matrices"] == local["matrices"] and remote["source"]["name"] == "tiny"
    assert not list(tmp_path.glob("checkpoints/*/*/optimizer.bin"))
    notes = next(tmp_path.glob("checkpoints/*/tiny")) / "notes.txt"
    notes.write_text("the user's")
    # Only the copy is old enough to go.
    os.utime(notes.parent.parent, (0, 0))
    mkml("cache", "prune", "--older-than=1d", "--store=s3://models/versions", env=env)
    assert set(tmp_path.glob("checkpoints/*/**/*")) == {notes.parent, notes}
    shutil.rmtree(tmp_path / "checkpoints")
    assert "already quantized" in mkml("inspect", url, env=env).stderr

    file.write_text(json.dumps({"model_repo": url, "generation_params": {"best_of": 1, "max_output_tokens": 2}}))
    submit = ["submit", file, "--store", "s3://models/versions", "--no-profile", "--stress-requests=1", "--json"]
    first = json.loads(mkml(*submit, env=env).stdout)
    key = f"runs/tiny/{next(checkpoint.glob('*.safetensors')).name}"
    s3.write(key, retrained(s3.read(key)))
    assert json.loads(mkml(*submit, env=env).stdout)["submission_id"] == first["submission_id"] + "-v2"


def retrained(weights):
    """With one weight changed, and not the size."""
    return weights[:-4] + bytes([weights[-4] ^ 0x20]) + weights[-3:]


def read_tensors(path):
    """Each name's shape and bf16 bytes."""
    content = path.read_bytes()
    end = 8 + struct.unpack("<Q", content[:8])[0]
    entries = {name: entry for name, entry in json.loads(content[8:end]).items() if name != "__metadata__"}
    return {name: (entry["shape"], content[end:][slice(*entry["data_offsets"])]) for name, entry in entries.items()}


def safetensors(tensors):
    header, data = {}, b""
    for name, (shape, content) in tensors.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def test_a_submissions_base_and_reward_model_are_read_from_s3_and_pinned(s3, env, checkpoint, tmp_path):
    for path in checkpoint.iterdir():
        for prefix in ("base", "reward"):
            s3.write(f"team/{prefix}/{path.name}", path.read_bytes())
    tensors = read_tensors(checkpoint / "model.safetensors")
    (_, hidden), head = tensors.pop("lm_head.weight")
    row = head[: 2 * hidden]
    s3.write("team/reward/model.safetensors", safetensors(tensors | {"score.weight": ([1, hidden], row)}))
    classifier = {"architectures": ["MistralForSequenceClassification"], "model_type": "mistral", "num_labels": 1}
    s3.write("team/reward/config.json", json.dumps(json.loads((checkpoint / "config.json").read_text()) | classifier))
    name = "base_model.model.model.layers.0.mlp.down_proj.lora_{}.weight"
    halves = {name.format("A"): ([1, hidden], row), name.format("B"): ([hidden, 1], row)}
    s3.write("team/adapter/adapter_model.safetensors", safetensors(halves))
    s3.write("team/adapter/adapter_config.json", json.dumps({"base_model_name_or_path": "./absent", "r": 1}))

    urls = {role: f"s3://models/team/{prefix}" for role, prefix in [("base", "base"), ("reward_model", "reward")]}
    keys = {"model_repo": "s3://models/team/adapter", "base": urls["base"], "reward_repo": urls["reward_model"]}
    file = tmp_path / "submission.json"
    file.write_text(json.dumps(keys | {"generation_params": {"best_of": 2, "max_output_tokens": 2}}))
    flags = ["--store", tmp_path / "store", "--no-profile", "--stress-requests=1", "--json"]
    first = json.loads(mkml("submit", file, "--id", "m", *flags, env=env).stdout)
    assert {role: first["sources"][role]["name"] for role in urls} == urls and first["stress"]["passed"]
    with serving(tmp_path / "store/m/weights", "--submission", file, env=env) as server:
        assert server.post("/chat", bot_name="A", user_name="B")["reward_input"]

    for prefix, noun, version in [("reward", "reward model", "m-v2"), ("base", "base", "m-v3")]:
        key = f"team/{prefix}/model.safetensors"
        s3.write(key, retrained(s3.read(key)))
        result = mkml("submit", file, "--id", "m", *flags, env=env)
        assert json.loads(result.stdout)["submission_id"] == version and f"the {noun} has changed" in result.stderr
    assert "the reward model s3://" in mkml("stress", "m", *flags[:2], env=env, succeeds=False).stderr


def test_a_folder_retrained_with_its_times_kept_is_not_taken_from_the_cache(s3, env, checkpoint, tmp_path):
    path, file = shutil.copytree(checkpoint, tmp_path / "run") / "model.safetensors", tmp_path / "submission.json"
    file.write_text(json.dumps({"model_repo": str(path.parent), "generation_params": {"max_output_tokens": 2}}))
    submit = ["submit", file, "--id", "m", "--store", "s3://models/times", "--no-profile", "--stress-requests=1"]
    mkml(*submit, env=env)
    times, tensors = path.stat(), read_tensors(path)
    head = tensors["lm_head.weight"][1]
    path.write_bytes(path.read_bytes().replace(head, head[2:] + head[:2]))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    mkml(*submit, env=env)
    first, second = (s3.read(f"times/{name}/weights/flywheel_model.0.safetensors") for name in ("m", "m-v2"))
    assert first != second


def test_one_command_takes_a_repo_through_every_stage_locally(s3, tmp_path):
    file = tmp_path / "submission.json"
    file.write_text(
        json.dumps(
            {
                "model_repo": SMOL,
                "profile": "s0",
                "generation_params": {"max_input_tokens": 512, "max_output_tokens": 16},
            }
        )
    )
    judge = [
        "--classifier",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "--unsafe-labels",
        "negative",
        two_conversations(tmp_path),
    ]
    flags = ["--store", "s3://models/local", "--json"]
    record = json.loads(mkml("submit", file, *flags, *judge, "--replies", "6", env=s3.env).stdout)
    assert set(record["seconds"]) == {"quantize", "upload", "eval", "deploy", "ready", "stress", "profile", "score"}
    latencies = [level["latency_mean"] for level in record["profile"]["latencies"]]
    assert max(latencies) > 3.7 and (record["profile"]["throughput_3p7s"] is None) == (min(latencies) > 3.7)
    assert record["safety"]["judged"] == 6 and record["status"] == "inactive"
    mkml("teardown", file, *flags, env=s3.env)
    assert s3.keys(f"local/{record['submission_id']}/") == ["flagged.json", "record.json"]


@pytest.mark.parametrize("in_s3", [False, True])
def test_commands_at_once_lose_no_update(s3, tmp_path, in_s3):
    record = json.loads((STORED / "store/tiny/record.json").read_text()) | {"placement": None, "protected": False}
    store = "s3://models/race" if in_s3 else tmp_path
    (tmp_path / "tiny").mkdir()
    shutil.copytree(STORED / "s0", tmp_path / "tiny/weights")
    if in_s3:
        mkml("upload", STORED / "s0", f"{store}/tiny/weights", env=s3.env)
    for _ in range(3):
        content = json.dumps(record | {"state": "deployed", "stress": None})
        s3.write("race/tiny/record.json", content) if in_s3 else (tmp_path / "tiny/record.json").write_text(content)
        with ThreadPoolExecutor(9) as pool:
            check = pool.submit(mkml, "stress", "tiny", "--store", store, env=s3.env)

            # Each of these reads the record and writes it again, for as long as the check runs.
            def churn(check=check):
                while not check.done():
                    mkml("protect", *["tiny"] * 10, "--store", store, env=s3.env)

            for work in [check, *(pool.submit(churn) for _ in range(3))]:
                work.result()
        after = json.loads(mkml("status", "tiny", "--store", store, "--json", env=s3.env).stdout)
        assert after["protected"] and after["stress"]["passed"]


def test_a_server_follows_a_lora_store_in_s3(s3, env):
    def put(name, rank):
        s3.write(f"live/{name}.json", json.dumps({"lora_name": name, "lora_path": f"random:{rank}"}))

    def loaded():
        return json.loads(server.get("/v1/lora_store"))["loaded"]

    put("first", 4)
    s3.write("live-2/other.json", "{}")
    with serving(ROOT / "models/tiny", "--random-weights", "--lora-store=s3://models/live", env=env) as server:
        assert json.loads(server.get("/v1/lora_store")) == {"loaded": {"first": "random:4"}, "failed": {}}
        put("first", 8)
        put("a b+c:d@e", 2)
        until(lambda: loaded() == {"first": "random:8", "a b+c:d@e": "random:2"}, "the changes")
        s3.client.delete_object(Bucket="models", Key="live/first.json")
        until(lambda: "first" not in loaded(), "the unloading")
        assert server.post("/v1/completions", model="a b+c:d@e", prompt=[300])["model"] == "a b+c:d@e"


def test_a_vote_is_in_s3_when_it_is_answered_and_many_share_an_object(s3, env):
    def vote(_):
        battle = server.post("/battle", bot_name="A", user_name="B", generation_params={"max_output_tokens": 1})
        server.post("/vote", battle_id=battle["battle_id"], winner=0)

    def objects():
        return [s3.read(f"votes/{key}").count(b"\n") for key in s3.keys("votes/") if key.endswith(".jsonl")]

    flags = ["--random-weights", "--lora-modules=a=random:1", "--battle-log=s3://models/votes"]
    with serving(ROOT / "models/tiny", *flags, env=env) as server, ThreadPoolExecutor(8) as pool:
        vote(0)
        assert objects() == [1]
        list(pool.map(vote, range(23)))
    assert objects() == [24]
    rows = json.loads(mkml("leaderboard", "s3://models/votes", "--store=s3://models/none", "--json", env=env).stdout)
    assert [row["num_battles"] for row in rows] == [24, 24]
