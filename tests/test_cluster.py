"""The pipeline's cluster targets."""

import json
import os
import re
import shutil
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy
import pytest
import yaml
from cluster import AWKWARD, PLURALS, SHORT, example
from conftest import SMOL, mkml, two_conversations, until, write_adapter
from kserve import MODE
from node import FLAKY_IMAGE, TAINT, splice
from safetensors.numpy import save_file
from services import SECRET_KEY

pytest_plugins = ["cluster"]
TARGETS = ["kubernetes", "kserve"]
RAW = "RawDeployment"
NO_SURGE = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}
# Only a server that has its model can tell that this is too little.
TINY_CACHE = "MKML_KV_CACHE_SIZE=1"


@pytest.mark.parametrize("target", TARGETS)
def test_a_repo_becomes_a_healthy_service_and_is_torn_down(cluster, target, tmp_path):
    file = cluster.file(SMOL, f"smol-{target}", profile="s0", formatter={"memory_template": AWKWARD})
    flags = [file, "--target", target, "--secret", "store", "--max-replicas", "2"]
    submit = ["submit", *flags, "--no-profile", two_conversations(tmp_path)]
    record = cluster.json(*submit)
    name, api = record["submission_id"], cluster.api
    assert record["status"] == "deployed" and record["stress"]["passed"]
    assert set(record["seconds"]) == {"quantize", "eval", "template", "deploy", "ready", "stress"}
    assert 0 < record["quality"]["kld"] < 0.01 and not record["quality"]["warnings"]
    assert {"record.json", "weights/flywheel.json"} < set(cluster.s3.keys(f"all/{name}/"))
    assert SECRET_KEY not in json.dumps([record, *(api.list(plural, name) for plural in PLURALS)])

    proxy = f"services/{record['placement']['url'].split('/')[2].split('.')[0]}:80/proxy"
    answer = api.call("POST", f"{proxy}/chat", {"bot_name": "A", "user_name": "B", "memory": "M"})
    assert answer["model_input"].startswith(AWKWARD.format(memory="M")) and len(answer["candidates"]) == 2
    assert answer["submission_id"] == name
    assert ": started" not in cluster.run(*submit).stderr

    assert cluster.json("deactivate", name)[0]["status"] == "inactive"
    until(lambda: not api.list("pods", name), "the pods to go")
    cluster.run("deploy", *flags, "--no-wait")
    assert cluster.json("wait", name)["status"] == "deployed" and cluster.json("stress", name)["passed"]

    bystander = {"name": f"{name}-notes", "labels": {"app.kubernetes.io/instance": name}}
    api.call("POST", "configmaps", {"metadata": bystander})
    for _ in range(2):
        assert cluster.json("teardown", file)[0]["status"] == "torndown"
    api.call("DELETE", f"configmaps/{name}-notes")
    assert cluster.is_clear_of(name)
    assert cluster.s3.keys(f"all/{name}/") == ["record.json"] and cluster.node.exit_codes[-2:] == [0, 0]


@pytest.mark.parametrize(
    ("target", "flags", "stage", "cause"),
    [
        ("kubernetes", ["--image", "typo"], "quantize", "registry.test/typo: not found"),
        ("kubernetes", ["--env", "MKML_DEVICE=cuda:9"], "quantize", "exit code 1. Its last lines:"),
        ("kubernetes", ["--env", TINY_CACHE], "ready", "the KV cache gets"),
        ("kserve", ["--env", TINY_CACHE], "ready", "CrashLoopBackOff"),
        ("kubernetes", ["--gpu-type", "not a label"], "template", "nodeSelector: Invalid value"),
    ],
)
def test_a_failed_stage_says_why_and_removes_what_it_made(cluster, stored, request, target, flags, stage, cause):
    file = cluster.file(stored, f"fault-{request.node.callspec.indices['flags']}")
    error = cluster.run("submit", file, "--target", target, "--secret", "store", *flags, succeeds=False).stderr
    record = cluster.json("status", file)
    assert f"the {stage} stage failed" in error and cause in error
    assert record["status"] == "failed" and cause in record["failure"]
    assert cluster.is_clear_of(record["submission_id"])
    # Or the next would share its weights, and need no Job.
    cluster.run("teardown", file)


def test_what_pods_would_fail_on_is_refused_before_anything_is_made(cluster, checkpoint, stored):
    hot = {"generation_params": {"temperature": -1}}
    for repo, settings, flags, cause in [
        (checkpoint, {}, [], "is a local path"),
        (stored, {"reward_repo": str(checkpoint)}, [], "is a local path"),
        (stored, hot, [], "generation_params.temperature must be at least 0"),
        (stored, {}, ["--env", "MKML_MAX_NUM_SEQS=1"], "best_of must be from 1 to 1"),
        (stored, {}, ["--env", "MKML_MAX_MODEL_LEN=4"], "max_output_tokens is 8"),
        (stored, {}, ["--env", "MKML_THREADS=many"], "invalid value 'many'"),
        (stored, {"formatter": {"user_template": "{message"}}, [], "user_template"),
    ]:
        submit = ["submit", cluster.file(repo, "early", **settings), "--id=early", "--target=kubernetes", *flags]
        for mode in [], ["--dry-run"]:
            assert cause in cluster.run(*submit, *mode, succeeds=False).stderr
    assert cluster.is_clear_of("early") and not cluster.s3.keys("all/early/")


def test_a_job_reserves_its_disk_and_an_eviction_for_disk_is_reported(cluster, stored):
    submit = ["submit", cluster.file(stored, "full"), "--id=full", "--target=kubernetes", "--secret=store"]
    cluster.node.room = 0
    with ThreadPoolExecutor() as pool:
        submitted = pool.submit(cluster.run, *submit, succeeds=False)
        try:
            (pod,) = until(lambda: cluster.api.list("pods", "full"), "the Job's pod")
        finally:
            cluster.node.evictions, cluster.node.shortage, cluster.node.room = 1, "ephemeral-storage", None
        assert "evicted for want of disk: The node was low on resource: ephemeral-storage" in submitted.result().stderr
    resources = pod["spec"]["containers"][0]["resources"]
    assert resources["requests"]["ephemeral-storage"] == "2Gi" and "ephemeral-storage" not in resources["limits"]
    cluster.run("teardown", "full")


def test_the_api_server_is_reached_through_a_proxy_or_past_one(cluster, stored):
    tunnels = []

    def tunnel(client, *_):
        host, port = client.recv(4096).split()[1].decode().split(":")
        assert host == "127.0.0.1"
        tunnels.append(port)
        with socket.create_connection((host, int(port))) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=splice, args=(client, server), daemon=True).start()
            splice(server, client)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), tunnel) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        env = {name: value for name, value in cluster.env.items() if not name.upper().endswith("_PROXY")}
        env["HTTPS_PROXY"] = f"http://127.0.0.1:{proxy.server_address[1]}"
        store, cluster.node.room = f"--store={cluster.folder / 'store'}", 0
        deploy = ["deploy", cluster.file(stored, "far"), "--id=far", "--target=kubernetes", "--no-wait", store]
        mkml(*deploy, env=env | {"NO_PROXY": "example.test,127.0.0.1"})
        assert cluster.api.list("deployments", "far") and not tunnels
        mkml("teardown", "far", store, env=env)
        assert cluster.is_clear_of("far") and tunnels
        proxy.shutdown()


def test_an_autoscaler_is_refused_on_a_kserve_that_is_too_old(cluster, stored):
    labels, api = {"control-plane": "kserve-controller-manager"}, cluster.api
    api.call("POST", "namespaces", {"metadata": {"name": "kserve"}})
    pod = {"containers": [{"name": "manager", "image": "kserve/kserve-controller:v0.15.0"}]}
    spec = {
        "replicas": 0,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    controller = {"metadata": {"name": "kserve-controller-manager"}, "spec": spec}
    api.request("POST", "apis/apps/v1/namespaces/kserve/deployments", controller)
    deploy = ["deploy", cluster.file(stored, "old"), "--id=old", "--target=kserve", "--max-replicas=2"]
    error = mkml(*deploy, env=cluster.env | {"KUBECONFIG": api.kubeconfig("admin")}, succeeds=False).stderr
    assert "needs KServe 0.15.1 or later, and this is 0.15.0" in error and cluster.is_clear_of("old")


def test_the_job_that_quantizes_evaluates_and_shared_weights_need_only_an_evaluation(cluster, stored):
    def submit(name, most, succeeds=True, **settings):
        flags = ["--id", name, "--target", "kubernetes", "--secret", "store", "--no-profile", "--stress-requests", "1"]
        known = set(cluster.node.containers) | set(cluster.node.addresses)
        result = cluster.run("submit", cluster.file(stored, name, **settings), *flags, *most, succeeds=succeeds)
        return result.stderr, len(set(cluster.node.addresses) - known)

    error, pods = submit("lossy", ["--max-kld=0"], succeeds=False)
    assert "the eval stage failed" in error and "above --max-kld" in error and pods == 1
    assert cluster.is_clear_of("lossy") and not cluster.s3.keys("all/lossy/eval/")

    _, pods = submit("heir", ["--max-kld=10"], formatter={"response_template": "{bot_name} says"})
    cluster.run("teardown", "lossy")
    record = cluster.json("status", "heir")
    assert pods == 2 and record["quality"]["kld"] > 0 and cluster.s3.keys("all/heir/") == ["record.json"]
    cluster.api.call("DELETE", f"pods/{cluster.api.list('pods', 'heir')[0]['metadata']['name']}")
    assert cluster.json("wait", "heir")["status"] == "deployed"
    cluster.run("teardown", "heir")
    assert cluster.s3.keys("all/lossy/") == ["record.json"]


def test_what_is_not_ours_is_never_replaced_and_a_keyed_service_is_checked(cluster, stored):
    cluster.api.call("POST", "secrets", {"metadata": {"name": "key"}, "stringData": {"MKML_API_KEY": "open-sesame"}})
    submit = ["submit", cluster.file(stored, "taken"), "--id", "taken", "--target", "kubernetes", "--no-profile"]
    submit += ["--api-key", "open-sesame", "--no-eval"]
    assert "--api-key cannot take effect" in cluster.run(*submit, succeeds=False).stderr
    submit += ["--secret", "store"]
    assert "must have an API key, and has none" in cluster.run(*submit, succeeds=False).stderr
    submit += ["--secret", "key"]
    another = cluster.run(*[word if word != "open-sesame" else "open-barley" for word in submit], succeeds=False)
    assert "answers 401 to --api-key" in another.stderr and cluster.is_clear_of("taken")
    cluster.run("deploy", *(word for word in submit[1:] if word not in ("--no-profile", "--no-eval")), "--no-wait")
    assert "answers 401" in cluster.run("wait", "taken", "--api-key=open-barley", succeeds=False).stderr
    cluster.api.call("POST", "configmaps", {"metadata": {"name": "taken"}, "data": {"theirs": "yes"}})
    assert "ConfigMap taken exists, and is not ours" in cluster.run(*submit, succeeds=False).stderr
    assert cluster.api.call("GET", "configmaps/taken")["data"] == {"theirs": "yes"}
    cluster.api.call("DELETE", "configmaps/taken")
    cluster.run(*submit)
    assert "401" in cluster.run("stress", "taken", "--stress-rounds", "1", succeeds=False).stdout
    cluster.run("teardown", "taken")


def test_a_rerun_applies_what_differs_and_its_failure_spares_a_live_or_protected_service(cluster, stored):
    where = ["--target", "kubernetes", "--namespace", cluster.api.NAMESPACE]
    deploy = ["deploy", cluster.file(stored, "live"), "--id", "live", *where, "--secret", "store"]
    cluster.run(*deploy, "--replicas", "2")
    assert cluster.api.call("GET", "poddisruptionbudgets/live")["spec"]["maxUnavailable"] == 1
    until(lambda: len(cluster.pods("live")) == 2, "both pods")
    pods = cluster.pods("live")
    cluster.run(*deploy, "--max-replicas", "3")
    assert cluster.api.call("GET", "deployments/live")["spec"]["replicas"] == 2 and cluster.pods("live") == pods
    assert "quantize: finished already" in cluster.run(*deploy).stderr
    assert cluster.api.call("GET", "deployments/live")["spec"]["replicas"] == 1
    assert not cluster.api.list("poddisruptionbudgets", "live")
    cluster.api.call("DELETE", "services/live")
    assert "ready: finished in" in cluster.run(*deploy).stderr

    # Another command than the one that began an update may see it fail.
    pods, before = cluster.pods("live"), cluster.json("status", "live")
    cluster.run(*deploy, "--image", "typo", "--replicas", "2", "--no-wait")
    assert "was rolled back" in cluster.run("wait", "live", succeeds=False).stderr
    after = cluster.json("status", "live")
    assert "typo: not found" in after["failure"] and after | {"failure": None} == before
    assert cluster.pods("live") == pods and not cluster.api.list("poddisruptionbudgets", "live")
    assert cluster.json("status", "live", *where)["status"] == "deployed" and cluster.json("stress", "live")["passed"]

    # The node has room for one new pod beside the old, which stays until there are two. The first pull fails.
    cluster.node.room = 2
    with ThreadPoolExecutor() as pool:
        update = ["submit", *deploy[1:], "--no-profile", "--replicas", "2", "--image", FLAKY_IMAGE]
        update = pool.submit(cluster.run, *update)
        try:
            until(lambda: cluster.api.call("GET", "deployments/live")["status"].get("readyReplicas") == 2, "a new pod")
            assert not wait([update], timeout=1.5).done and "ready" not in cluster.json("status", "live")["seconds"]
        finally:
            cluster.node.room = None
        assert "ImagePullBackOff" in update.result().stderr and not cluster.pods("live") & pods
    cluster.run("deactivate", "live")
    cluster.run(*deploy, "--image", "typo", "--no-wait")
    cluster.run("protect", "live")
    cluster.run("wait", "live", succeeds=False)
    assert cluster.api.list("deployments", "live")
    cluster.run("protect", "--off", "live")
    assert "not in that" in cluster.run("teardown", "live", "--namespace", "other", succeeds=False).stderr

    elsewhere = cluster.folder / "elsewhere"
    elsewhere.write_text(Path(cluster.env["KUBECONFIG"]).read_text().replace("127.0.0.1", "localhost"))
    error = mkml("teardown", "live", env=cluster.env | {"KUBECONFIG": str(elsewhere)}, succeeds=False).stderr
    assert "its context now leads to" in error and "flywheel.json" in cluster.s3.keys("all/live/weights/")
    cluster.run("teardown", "live", *where)
    assert cluster.is_clear_of("live")


@pytest.mark.parametrize("target", TARGETS)
def test_an_update_needs_no_spare_gpu_and_nor_does_its_rollback(cluster, stored, target):
    name, node = f"update-{target}", cluster.node
    flags = [cluster.file(stored, name), "--id", name, "--target", target, "--secret", "store", "--no-profile"]
    submit = ["submit", *flags, "--stress-requests", "2", "--toleration", "sku=gpu:NoSchedule"]
    # The Job is evicted once. The only GPU is on a tainted node.
    node.taints, node.room, node.evictions = [TAINT], 1, 1
    cluster.run(*submit, "--no-surge")
    assert node.evictions == 0 and len(old := cluster.pods(name)) == 1

    error = cluster.run(*submit, "--no-surge", "--env", TINY_CACHE, succeeds=False).stderr
    assert "the KV cache gets" in error and "was rolled back" in error
    assert len(restored := cluster.pods(name)) == 1 and restored != old
    assert ": started" not in cluster.run(*submit, "--no-surge").stderr
    cluster.run("teardown", name)


def fine_tune(checkpoint, folder):
    """A change of rank 2 to one matrix, as a PEFT adapter and as a merged checkpoint."""
    module, peft, merged = (
        "model.layers.0.mlp.down_proj",
        folder / "peft",
        shutil.copytree(checkpoint, folder / "merged"),
    )
    a, b = numpy.random.default_rng(0).normal(0, 0.1, (2, 2, 128)).astype("f4")
    peft.mkdir()
    halves = {f"base_model.model.{module}.lora_{half}.weight": value for half, value in [("A", a), ("B", b.T.copy())]}
    save_file(halves, peft / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(checkpoint)}
    (peft / "adapter_config.json").write_text(json.dumps(config))

    # numpy has no bf16, which is the upper half of an f32.
    content = bytearray((merged / "model.safetensors").read_bytes())
    length = int.from_bytes(content[:8], "little")
    start, end = (8 + length + at for at in json.loads(content[8 : 8 + length])[f"{module}.weight"]["data_offsets"])
    weights = (numpy.frombuffer(content[start:end], "u2").astype("u4") << 16).view("f4") + (b.T @ a).ravel()
    content[start:end] = ((weights.view("u4") + 0x8000) >> 16).astype("u2").tobytes()
    (merged / "model.safetensors").write_bytes(content)
    return peft, merged


@pytest.mark.parametrize("target", TARGETS)
def test_fine_tunes_reach_every_pod_of_their_base_with_no_restart(cluster, checkpoint, stored, tmp_path, target):
    base, api, (peft, merged) = f"base-{target}", cluster.api, fine_tune(checkpoint, tmp_path)
    gpu = {"containers": [{"name": "mkml", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]}
    (patch := tmp_path / "gpu.json").write_text(json.dumps(gpu))
    flags = ["--id", base, "--target", target, "--secret", "store", "--replicas", "2", "--patch", patch]
    deploy = ["deploy", cluster.file(stored, base, profile="s0"), *flags]
    cluster.run(*deploy, "--max-loras", "2")

    def served():
        """The models of each ready pod."""
        pods = [pod for pod in api.list("pods", base) if "deletionTimestamp" not in pod["metadata"]]
        pods = [pod for pod in pods if any(own["ready"] for own in pod["status"].get("containerStatuses", []))]
        lists = [api.call("GET", f"pods/{pod['metadata']['name']}:8080/proxy/v1/models")["data"] for pod in pods]
        return [{model["id"] for model in models} for models in lists]

    def submit(file, **options):
        return cluster.run("submit", file, "--onto", base, "--no-profile", "--stress-requests", "2", **options)

    until(lambda: len(served()) == 2, "both pods")
    pods, pirate = cluster.pods(base), cluster.file(peft, "pirate", generation_params=SHORT | {"best_of": 3})
    submit(pirate)
    assert served() == [{base, "pirate"}] * 2 and cluster.json("status", pirate)["stress"]["passed"]
    # The servers evaluate it, unless a threshold needs a Job.
    quality = cluster.json("status", pirate)["quality"]
    assert (
        quality["kld"] is None and len(quality["samples"]) == 4 and quality["base_perplexity"] != quality["perplexity"]
    )
    cluster.run("submit", pirate, "--onto", base, "--no-profile", "--max-kld=1")
    assert cluster.json("status", pirate)["quality"]["kld"] > 0

    # One pod holds the battle, and the other takes its vote.
    one, other = (f"pods/{pod['metadata']['name']}:8080/proxy" for pod in api.list("pods", base))
    battle = api.call("POST", f"{one}/battle", {"bot_name": "A", "user_name": "B"})
    for pod in other, one:
        assert api.call("POST", f"{pod}/vote", {"battle_id": battle["battle_id"], "winner": 0})["recorded"]

    # A merged checkpoint is for a Job, which takes no GPU and gets no requests.
    poet = cluster.file(cluster.upload(merged), "poet")
    plan = cluster.json("submit", poet, "--onto", base, "--dry-run")
    cluster.node.room = 2
    with ThreadPoolExecutor() as pool:
        submitted = pool.submit(submit, poet)
        try:
            (pod,) = until(lambda: api.list("pods", plan["submission_id"]), "the Job's pod")
        finally:
            cluster.node.room = None
        submitted.result()
    selector = api.list("services", base)[0]["spec"]["selector"]
    assert "nvidia.com/gpu" not in json.dumps(pod["spec"]) and not selector.items() <= pod["metadata"]["labels"].items()
    assert pod["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"] == "2Gi"
    assert plan["job"] and served() == [{base, "pirate", "poet"}] * 2 and cluster.pods(base) == pods

    wide = cluster.file(peft, "wide", generation_params={"best_of": 200})
    assert re.search("the pod .* reports: .*best_of", submit(wide, succeeds=False).stderr)
    assert cluster.s3.keys(f"all/{base}/fine-tunes/") == ["pirate.json", "poet.json"]

    api.call("DELETE", f"pods/{api.list('pods', base)[0]['metadata']['name']}")
    assert until(lambda: len(now := served()) == 2 and now, "another pod") == [{base, "pirate", "poet"}] * 2
    if target == "kubernetes":
        error = cluster.run(*deploy, "--env", "MKML_MAX_NUM_SEQS=2", succeeds=False).stderr
        assert "would lose the fine-tune pirate" in error and "was rolled back" in error
        until(lambda: served() == [{base, "pirate", "poet"}] * 2, "both pods")
    assert plan["submission_id"] in cluster.run("teardown", base, succeeds=False).stderr
    assert cluster.json("deactivate", pirate)[0]["status"] == "inactive" and served() == [{base, "poet"}] * 2
    cluster.run("teardown", base, pirate, poet, wide)
    for name in base, plan["submission_id"]:
        kept = [key for key in cluster.s3.keys(f"all/{name}/") if not key.startswith("battles/")]
        assert cluster.is_clear_of(name) and kept == ["record.json"]
    battles = {row["submission_id"]: row["num_battles"] for row in cluster.json("leaderboard")}
    assert battles[base] == battles[cluster.json("status", pirate, "--onto", base)["submission_id"]] == 1


def test_a_name_moves_on_two_pods_under_traffic_with_no_restart(cluster, checkpoint, stored, tmp_path):
    flags = ["--id", "stable", "--target", "kubernetes", "--secret", "store", "--replicas", "2", "--enable-lora"]
    cluster.run("deploy", cluster.file(stored, "stable"), *flags)
    file = cluster.file(write_adapter(tmp_path / "next", checkpoint), "next")
    cluster.run("deploy", file, "--onto", "stable", "--id", "next")
    until(lambda: len(cluster.pods("stable")) == 2, "both pods")
    pods = cluster.pods("stable")
    routes = [f"pods/{pod['metadata']['name']}:8080/proxy" for pod in cluster.api.list("pods", "stable")]
    until(lambda: all(cluster.api.call("GET", f"{route}/v1/models") for route in routes), "both servers")
    body = {"model": "prod", "bot_name": "A", "user_name": "B", "generation_params": {"max_output_tokens": 1}}

    def answering(**keys):
        return [cluster.api.call("POST", f"{route}/chat", body | keys)["submission_id"] for route in routes]

    def traffic():
        seen = set()
        while not is_over.wait(0.02):
            seen.update(answering())
        return seen

    cluster.run("promote", "stable", "--as", "prod")
    is_over = threading.Event()
    with ThreadPoolExecutor() as pool:
        seen = pool.submit(traffic)
        try:
            cluster.run("promote", "next", "--as", "prod", "--share", "0.5")
            assert {tuple(answering(user=str(user))) for user in range(20)} == {("stable",) * 2, ("next",) * 2}
            cluster.run("promote", "next", "--as", "prod")
            assert answering() == ["next"] * 2
            assert "points at next" in cluster.run("teardown", "next", succeeds=False).stderr
            for _ in range(2):
                cluster.run("rollback", "prod")
            cluster.run("teardown", "next")
            assert answering() == ["stable"] * 2
        finally:
            is_over.set()
    assert seen.result() == {"stable", "next"} and cluster.pods("stable") == pods
    cluster.run("rollback", "prod", "--remove")
    cluster.run("teardown", "stable")


@pytest.mark.parametrize("release", [15, 16, 17])
def test_each_kserve_release_gets_a_private_service_that_it_lets_change_and_go(cluster, stored, release):
    name, api, cluster.kserve.release = f"release-{release}", cluster.api, release
    # No pod need run, and with a folder for its store there is no Job.
    cluster.node.room = 0
    store = ["--store", cluster.folder / "store"]
    deploy = ["deploy", cluster.file(stored, name), "--id", name, "--target", "kserve", "--no-surge", *store]
    deploy += ["--no-wait"]
    assert "--allow-unauthenticated" in cluster.run(*deploy, "--expose", succeeds=False).stderr
    cluster.run(*deploy, "--expose", "--allow-unauthenticated")
    until(lambda: api.call("GET", f"deployments/{name}-predictor")["spec"]["strategy"] == NO_SURGE, "the strategy")
    service = api.call("GET", f"inferenceservices/{name}")
    assert service["metadata"]["annotations"][MODE] == (RAW if release == 15 else "Standard")
    # The new name has not restarted the pods.
    assert api.call("GET", f"deployments/{name}-predictor")["spec"]["template"]["metadata"]["annotations"][MODE] == RAW
    until(lambda: api.call("GET", f"ingresses/{name}"), "the Ingress")

    cluster.run(*deploy, "--replicas", "2", "--max-replicas", "3", "--scale-target", "5")
    until(lambda: len(api.list("horizontalpodautoscalers", name)) == 1, "KServe's autoscaler to go")
    autoscaler = api.call("GET", f"horizontalpodautoscalers/{name}")
    assert autoscaler["spec"]["metrics"][0]["pods"]["target"]["averageValue"] == "5" and not api.list("ingresses")
    until(lambda: api.call("GET", f"deployments/{name}-predictor")["spec"]["replicas"] == 2, "the autoscaler")
    cluster.run("teardown", name, *store)
    assert cluster.is_clear_of(name)


def test_teardown_frees_what_an_earlier_release_left_and_keeps_the_weights_until_all_is_gone(cluster, stored):
    api, role = cluster.api, yaml.safe_load(example("kind: Role"))
    flags = [cluster.file(stored, "held"), "--id", "held", "--secret", "store"]
    cluster.run("submit", *flags, "--no-eval", "--no-profile", "--stress-requests=1")
    flags += ["--target", "kserve"]
    cluster.node.room = 0
    # Its role knew no disruption budgets.
    api.apply(json.loads(json.dumps(role).replace('"policy"', '"batch"')))
    try:
        log = cluster.run("deploy", *flags, "--replicas", "2", "--no-wait").stderr
        assert "gets no disruption budget" in log
        # Its services kept the mode's old name.
        cluster.kserve.release = None
        change = {"annotations": {MODE: RAW}, "finalizers": ["inferenceservice.finalizers", "test/hold"]}
        api.call("PATCH", "inferenceservices/held", {"metadata": change}, "merge-patch+json")
        cluster.kserve.release = 16
        with ThreadPoolExecutor() as pool:
            teardown = pool.submit(cluster.run, "teardown", "held")
            try:
                until(lambda: api.list("inferenceservices", "held")[0]["metadata"]["finalizers"] == ["test/hold"], "it")
                assert "flywheel.json" in cluster.s3.keys("all/held/weights/") and not teardown.done()
            finally:
                api.call("PATCH", "inferenceservices/held", {"metadata": {"finalizers": []}}, "merge-patch+json")
            teardown.result()
    finally:
        api.apply(role)
    assert cluster.is_clear_of("held") and cluster.s3.keys("all/held/") == ["record.json"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_dry_run_needs_no_cluster_and_prints_gpu_pods_that_the_api_server_accepts(cluster, target):
    file = cluster.file("Ünï/24B_v0.1", "No", formatter={"memory_template": AWKWARD})
    flags = ["--target", target, "--dry-run", "--gpu-type", "NVIDIA-L40S", "--secret", "store", "--max-replicas", "4"]
    env = {name: value for name, value in cluster.env.items() if name != "MKML_DEVICE"} | {"KUBECONFIG": os.devnull}
    (cluster.folder / "patch.yaml").write_text(example("priorityClassName") + "---\nmetadata: {labels: {team: chat}}")
    flags += ["--toleration", "sku=gpu:NoSchedule", "--toleration", "spot", "--runtime-class", "nvidia"]
    flags += ["--patch", cluster.folder / "patch.yaml"]
    s3 = {"AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true", "AWS_DISABLE_BULK_DELETE": "true"}
    s3 |= {"AWS_SERVER_SIDE_ENCRYPTION": "aws:kms", "AWS_SSE_KMS_KEY_ID": "alias/models"}
    # The shell's threads and card are this machine's.
    env |= s3 | {"MKML_THREADS": "2", "MKML_DEVICE": "cuda:1"}
    printed = mkml("submit", file, *flags, "--env", "A=on", "--env", "B=1e3", "--env", "C=$(A)", env=env).stdout
    objects = {item["kind"]: cluster.api.apply(item, "&dryRun=All") for item in yaml.safe_load_all(printed)}
    assert json.loads(objects["ConfigMap"]["data"]["submission.json"]) == json.loads(file.read_text())
    server = (
        objects["InferenceService"]["spec"]["predictor"]
        if target == "kserve"
        else objects["Deployment"]["spec"]["template"]["spec"]
    )
    for pod in [objects["Job"]["spec"]["template"]["spec"], server]:
        container = pod["containers"][0]
        assert container["resources"]["limits"]["nvidia.com/gpu"] == "1" and pod["enableServiceLinks"] is False
        assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-L40S"}
        assert container["resources"]["requests"].get("ephemeral-storage") == (None if pod is server else "80Gi")
        assert container["securityContext"]["readOnlyRootFilesystem"] and pod["securityContext"]["runAsNonRoot"]
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        assert [variables[name] for name in ("A", "B", "C", "MKML_DEVICE")] == ["on", "1e3", "$$(A)", "cuda"]
        assert s3.items() <= variables.items() and "MKML_THREADS" not in variables
        assert pod["tolerations"][1:] == [TAINT | {"operator": "Equal"}, {"key": "spot", "operator": "Exists"}]
        assert pod["runtimeClassName"] == "nvidia" and pod["priorityClassName"] == "inference"
        assert {"/cache", "/models"} <= {mount["mountPath"] for mount in container["volumeMounts"]}
    metadata = server if target == "kserve" else objects["Deployment"]["spec"]["template"]["metadata"]
    assert metadata["annotations"]["prometheus.io/port"] == "8080" and metadata["labels"]["team"] == "chat"
    (spread,), budget = server["topologySpreadConstraints"], objects["PodDisruptionBudget"]["spec"]
    assert spread["labelSelector"] == budget["selector"] and container["ports"][0]["name"] == "http"
    assert budget["selector"]["matchLabels"].items() <= metadata["labels"].items()
    assert objects["Job"]["spec"]["activeDeadlineSeconds"] == 1860 and objects["Job"]["spec"]["ttlSecondsAfterFinished"]
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
    assert probes == ["/health", "/health", "/health/live"]
