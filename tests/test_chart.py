"""The Helm chart and the ServingRuntime, on a real API server."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from cluster import AWKWARD, SHORT
from conftest import BINARY, ROOT, mkml, serving, until, write_adapter
from services import program

pytest_plugins = ["cluster"]
CHART = ROOT / "deploy/helm/mkml"
RUNTIME = yaml.safe_load((ROOT / "deploy/kserve/servingruntime.yaml").read_text())
MODEL = {"submission": {"model_repo": "acme/model"}}

# The same wishes, as values and as flags.
PLAIN = {}, []
EVERYTHING = (
    {
        "maxLoras": 4,
        "maxLoraRank": 16,
        "apiKeySecret": "key",
        "secrets": ["store", "key"],
        "serviceAccount": "reader",
        "imagePullSecret": "pull",
        "env": {"A": "$(B)", "MKML_KV_CACHE_SIZE": 2000000000, "MKML_STABLE_TRUNCATION": True},
        "cpus": "500m",
        "memory": "24Gi",
        "disk": "40Gi",
        "nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-L40S"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "runtimeClass": "nvidia",
        "startupSeconds": 3600,
        "replicas": 2,
        "noSurge": True,
        "autoscaler": {"maxReplicas": 5, "target": 12},
    },
    [
        "--max-loras=4",
        "--max-lora-rank=16",
        "--api-key=sesame",
        "--secret=store",
        "--secret=key",
        "--service-account=reader",
        "--image-pull-secret=pull",
        "--env=A=$(B)",
        "--env=MKML_KV_CACHE_SIZE=2000000000",
        "--env=MKML_STABLE_TRUNCATION=true",
        "--cpus=500m",
        "--memory=24Gi",
        "--disk=40Gi",
        "--gpu-type=NVIDIA-L40S",
        "--toleration=spot",
        "--runtime-class=nvidia",
        "--timeout=3600",
        "--replicas=2",
        "--no-surge",
        "--max-replicas=5",
        "--scale-target=12",
    ],
)
ON_THE_CPU = (
    {"device": "cpu", "replicas": 3, "env": {"MKML_LORA_MODULES": "one=acme/adapter"}},
    ["--device=cpu", "--replicas=3", "--env=MKML_LORA_MODULES=one=acme/adapter"],
)


def render(values, *flags, succeeds=True):
    command = [program("helm"), "template", "chat", CHART, "--namespace=chat", "--values=-", *flags]
    result = subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stderr
    return [item for item in yaml.safe_load_all(result.stdout) if item] if succeeds else result.stderr


def submitted(file, *flags):
    env = {"MKML_STORE": "s3://models/all", "MKML_IMAGE": "mkml:test", "AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    env |= {"AWS_ACCESS_KEY_ID": "unused", "AWS_SECRET_ACCESS_KEY": "unused", "KUBECONFIG": os.devnull}
    printed = mkml("deploy", file, "--id=chat", "--target=kubernetes", "--dry-run", *flags, env=env).stdout
    return list(yaml.safe_load_all(printed))


def as_accepted(api, objects):
    """Each kind's content, with the server's defaults, and without what it assigns."""
    accepted = {item["kind"]: api.apply(item, "&dryRun=All") for item in objects}
    contents = {kind: item.get("spec") or item["data"] for kind, item in accepted.items()}
    contents["ConfigMap"] = json.loads(contents["ConfigMap"]["submission.json"])
    del contents["Deployment"]["template"]["metadata"]["labels"]["mkml-revision"]
    del contents["Service"]["clusterIP"], contents["Service"]["clusterIPs"]
    return contents


@pytest.mark.parametrize(("values", "flags"), [PLAIN, EVERYTHING, ON_THE_CPU], ids=["plain", "everything", "cpu"])
def test_the_charts_objects_are_those_that_submit_makes(cluster, values, flags):
    file = cluster.file("acme/model", "chat", formatter={"memory_template": AWKWARD})
    values = values | {"model": "s3://models/all/chat/weights", "store": "s3://models/all/", "image": {"tag": "test"}}
    values["env"] = values.get("env", {}) | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    expected = as_accepted(cluster.api, submitted(file, *flags))
    assert as_accepted(cluster.api, render(values, f"--set-file=submission={file}")) == expected
    assert as_accepted(cluster.api, render(values | {"submission": json.loads(file.read_text())})) == expected


def test_another_submission_replaces_the_pods_and_the_monitor_finds_them(cluster):
    def objects(**keys):
        monitor = {"podMonitor": {"enabled": True, "labels": {"release": "prometheus"}}}
        rendered = render({"submission": MODEL["submission"] | keys} | monitor)
        return {item["kind"]: cluster.api.apply(item, "&dryRun=All") for item in rendered}

    before = objects()
    pod, monitor = before["Deployment"]["spec"]["template"], before["PodMonitor"]
    assert pod != objects(model_name="other")["Deployment"]["spec"]["template"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert monitor["spec"]["podMetricsEndpoints"][0]["port"] == pod["spec"]["containers"][0]["ports"][0]["name"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "give submission.model_repo, or model"),
        (MODEL | {"maxLoras": 8}, "maxLoras needs a store"),
        (MODEL | {"maxLora": 8}, "maxLora"),
        (MODEL | {"store": "/data"}, "store"),
        (MODEL | {"env": {"HF_TOKEN": "x"}}, "env.HF_TOKEN holds a secret"),
        (MODEL | {"env": {"HTTPS_PROXY": "http://me:sesame@proxy"}}, "env.HTTPS_PROXY holds a secret"),
        (MODEL | {"env": {"MKML_PORT": 9}}, "env.MKML_PORT cannot take effect"),
        (MODEL | {"image": {"tag": 1.1}}, "tag"),
        ({"model": "s3://a/b", "submission": {"revision": "v2"}}, "submission.revision cannot take effect"),
        ({"model": "s3://a/b", "submission": '{"profile": "s0"}'}, "submission.profile cannot take effect"),
        (MODEL | {"env": {"MKML_DEVICE": "cpu"}}, "set `device`"),
        (MODEL | {"service": {"type": "LoadBalancer"}}, "would open the server to anyone"),
    ],
)
def test_values_that_are_unsafe_or_misspelled_are_refused_by_name(values, cause):
    assert cause in render(values, succeeds=False)


def test_a_pod_refuses_a_template_that_drops_the_users_text(checkpoint, tmp_path):
    submission = {"model_repo": str(checkpoint), "formatter": {"user_template": "{user_name}:"}}
    objects = {item["kind"]: item for item in render({"submission": submission, "device": "cpu"})}
    (tmp_path / "submission.json").write_text(objects["ConfigMap"]["data"]["submission.json"])
    variables = objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]["env"]
    env = {variable["name"]: variable["value"].replace("/cache", str(tmp_path)) for variable in variables}
    flags = ["--submission", tmp_path / "submission.json", "--port=0"]
    assert "user_template lacks {message}" in mkml("serve", *flags, env=env, succeeds=False).stderr


def test_the_manuals_release_serves_and_takes_a_fine_tune_and_a_promotion(cluster, checkpoint, tmp_path):
    manual = (ROOT / "docs/helm.md").read_text()
    values = yaml.safe_load(re.search("```yaml\n(.*?)```", manual, re.S)[1].replace("my-bucket/mkml", "models/all"))
    values |= {"image": {"tag": "test"}, "device": "cpu", "nodeSelector": {}, "secrets": ["store"]}
    values |= {"model": values["model"].replace("my-bucket", "models"), "autoscaler": {}, "replicas": 1}
    values |= {"submission": {"model_repo": str(checkpoint), "generation_params": SHORT}}
    values["env"] |= {"AWS_ENDPOINT_URL": cluster.env["AWS_ENDPOINT_URL"]}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    secret = {"metadata": {"name": values["apiKeySecret"]}, "stringData": {"MKML_API_KEY": "sesame"}}
    cluster.api.call("POST", "secrets", secret)
    cluster.run("quantize", checkpoint, "--out", values["model"])
    cluster.file(write_adapter(tmp_path / "pirate", checkpoint), "pirate").rename(tmp_path / "pirate.json")
    path = f"{Path(BINARY).parent}:{Path(program('helm')).parent}:{os.environ['PATH']}"
    env = cluster.env | {"KUBECONFIG": cluster.api.kubeconfig("admin"), "PATH": path, "MKML_API_KEY": "sesame"}

    def shell(words):
        """Runs the manual's block that has these."""
        script = next(block for block in re.findall("```sh\n(.*?)```", manual, re.S) if words in block)
        script = script.replace("deploy/helm/mkml", str(CHART)).replace("my-bucket/mkml", "models/all")
        # Random weights would not pass the gate.
        script = script.replace("--onto chat", "--onto chat --no-eval --no-profile")
        result = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    shell("helm upgrade --install")
    pods = cluster.pods("chat")
    assert "points at chat (90%), pirate (10%)" in shell("mkml register")
    assert cluster.pods("chat") == pods
    with pytest.raises(OSError, match="401"):
        cluster.api.call("GET", "services/chat:80/proxy/v1/models")

    # mkml's own role suffices, and Helm's objects are never mkml's to change.
    assert cluster.json("register", "chat")["fine_tunes"] == {"pirate": "pirate"}
    assert "do not follow" in cluster.run("register", "chat", "--store=s3://models/other", succeeds=False).stderr
    assert "there is no Deployment absent" in cluster.run("register", "absent", succeeds=False).stderr
    cluster.run("rollback", "prod", "--remove", "--api-key=sesame")
    cluster.run("teardown", "pirate", "--api-key=sesame")
    for command in ["deploy", "--target=kubernetes"], ["deactivate"], ["wait"]:
        assert "is a Helm release" in cluster.run(*command, "chat", succeeds=False).stderr
    assert "helm uninstall chat" in cluster.run("teardown", "chat", succeeds=False).stderr
    assert cluster.json("status", "chat")["status"] == "deployed" and cluster.pods("chat") == pods

    shell("helm uninstall")
    until(lambda: cluster.is_clear_of("chat"), "the release to go")
    assert cluster.json("status", "chat")["status"] == "torndown"
    cluster.run("inspect", values["model"])


def test_the_runtimes_container_is_that_of_submit_and_answers_under_the_services_name(cluster, checkpoint):
    runtime = cluster.api.apply(RUNTIME, "&dryRun=All")["spec"]
    deployment = next(item for item in submitted(cluster.file("acme/model", "chat")) if item["kind"] == "Deployment")
    pod = deployment["spec"]["template"]["spec"]
    (actual,), (expected,) = runtime["containers"], pod["containers"]
    # KServe brings the model, and there is no record.
    of_a_record = ("AWS_ENDPOINT_URL", "MKML_CHECK_TEMPLATES", "MKML_NAME_STORE", "MKML_SUBMISSION_ID")
    expected["env"] = [variable for variable in expected["env"] if variable["name"] not in of_a_record]
    expected["volumeMounts"].pop()
    del pod["securityContext"]["fsGroup"]
    expected["securityContext"] |= pod["securityContext"]
    assert actual == expected | {key: actual[key] for key in ("name", "image", "args")}
    assert runtime["tolerations"] == pod["tolerations"] and runtime["volumes"] == pod["volumes"][:1]

    assert actual["args"][:6] == ["serve", "/mnt/models", *expected["args"][4:8]]
    with serving(checkpoint, *(flag.replace("{{.Name}}", "named") for flag in actual["args"][6:])) as server:
        assert server.post("/v1/models/named:predict", instances=[{"text": "a", "max_tokens": 1}])["predictions"]


def test_the_chart_and_the_runtime_have_the_binarys_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    assert RUNTIME["spec"]["containers"][0]["image"] == f"mkml:{version}"
