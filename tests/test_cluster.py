"""The pipeline's cluster targets. MKML_KSERVE_CRD names KServe's own schema, in place of a bare one."""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, SMOL, mkml, until
from node import IMAGE, Node
from services import S3, SECRET_KEY, ControlPlane

TARGETS = ["kubernetes", "kserve"]
PLURALS = ["inferenceservices", "deployments", "services", "horizontalpodautoscalers", "jobs", "configmaps", "pods"]
AWKWARD = "$(HOME) $$ {{x}} \"q\" 'yes': #no\n---\n\t é\u2028\x85👩 \\n\r\n  {memory} "
SHORT = {"max_input_tokens": 256, "max_output_tokens": 8, "best_of": 2}


def kserve_schema():
    if path := os.environ.get("MKML_KSERVE_CRD"):
        schema = yaml.load(Path(path).read_text(), yaml.CSafeLoader)
        schema["spec"].pop("conversion", None)
        return schema
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "serving.kserve.io",
        "scope": "Namespaced",
        "names": {"kind": "InferenceService", "plural": "inferenceservices"},
    }
    spec["versions"] = [{"name": "v1beta1", "served": True, "storage": True, "schema": anything}]
    return {"metadata": {"name": "inferenceservices.serving.kserve.io"}, "spec": spec}


class Cluster:
    """mkml gets only the role that the manual gives it, in a namespace that admits only restricted pods."""

    def __init__(self, folder, stack):
        # A socket's path must be short.
        egress = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "egress"
        self.s3, self.api, self.folder = S3(folder, stack), ControlPlane(folder, egress, stack), folder
        api, labels = self.api, {"pod-security.kubernetes.io/enforce": "restricted"}
        api.call("POST", "namespaces", {"metadata": {"name": api.NAMESPACE, "labels": labels}})
        api.call("POST", "secrets", {"metadata": {"name": "store"}, "stringData": self.s3.credentials})
        api.apply(yaml.safe_load(re.search("```yaml\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S)[1]))
        binding = {"subjects": [{"kind": "User", "name": "operator"}], "roleRef": {"kind": "Role", "name": "mkml"}}
        api.call("POST", "rolebindings", {"metadata": {"name": "mkml"}} | binding)
        api.call("POST", "customresourcedefinitions", kserve_schema())
        until(lambda: api.list("inferenceservices") == [], "the custom type")
        api.start_controllers(stack)
        self.node = Node(api, folder, egress, stack)
        self.env = self.s3.env | {"KUBECONFIG": api.kubeconfig("operator"), "MKML_STORE": "s3://models/all"}
        self.env |= {"MKML_NAMESPACE": api.NAMESPACE, "MKML_IMAGE": IMAGE}

    def file(self, repo, name, **settings):
        path = self.folder / f"{name}.json"
        path.write_text(
            json.dumps({"model_repo": str(repo), "model_name": name, "generation_params": SHORT} | settings)
        )
        return path

    def run(self, *arguments, succeeds=True):
        result = mkml(*arguments, env=self.env, succeeds=succeeds)
        assert SECRET_KEY not in result.stdout + result.stderr
        return result

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def is_clear_of(self, name):
        return not any(self.api.list(plural, name) for plural in PLURALS)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


@pytest.mark.parametrize("target", TARGETS)
def test_a_repo_becomes_a_healthy_service_and_is_torn_down(cluster, target):
    file = cluster.file(SMOL, f"smol-{target}", profile="s0", formatter={"memory_template": AWKWARD})
    flags = [file, "--target", target, "--secret", "store", "--max-replicas", "2"]
    record = cluster.json("submit", *flags, "--no-profile")
    name, api = record["submission_id"], cluster.api
    assert record["status"] == "deployed" and record["stress"]["passed"]
    assert set(record["seconds"]) == {"quantize", "template", "deploy", "ready", "stress"}
    assert {"record.json", "weights/flywheel.json"} < set(cluster.s3.keys(f"all/{name}/"))
    assert SECRET_KEY not in json.dumps([record, *(api.list(plural, name) for plural in PLURALS)])

    proxy = f"services/{record['placement']['url'].split('/')[2].split('.')[0]}:80/proxy"
    answer = api.call("POST", f"{proxy}/chat", {"bot_name": "A", "user_name": "B", "memory": "M"})
    assert answer["model_input"].startswith(AWKWARD.format(memory="M")) and len(answer["candidates"]) == 2
    assert ": started" not in cluster.run("submit", *flags, "--no-profile").stderr

    assert cluster.json("deactivate", name)[0]["status"] == "inactive"
    until(lambda: not api.list("pods", name), "the pods to go")
    cluster.run("deploy", *flags, "--no-wait")
    assert cluster.json("wait", name)["status"] == "deployed" and cluster.json("stress", name)["passed"]

    bystander = {"name": f"{name}-notes", "labels": {"app.kubernetes.io/instance": name}}
    api.call("POST", "configmaps", {"metadata": bystander})
    for _ in range(2):
        assert cluster.json("teardown", file)[0]["status"] == "torndown"
    api.call("DELETE", f"configmaps/{name}-notes")
    until(lambda: cluster.is_clear_of(name), "the objects to go")
    assert cluster.s3.keys(f"all/{name}/") == ["record.json"] and cluster.node.exit_codes[-2:] == [0, 0]


@pytest.mark.parametrize(
    ("target", "flags", "stage", "cause"),
    [
        ("kubernetes", ["--image", "typo"], "quantize", "ImagePullBackOff: no image typo"),
        (
            "kubernetes",
            ["--env", "MKML_THREADS=many"],
            "quantize",
            "exit code 2. Its last lines:\nerror: invalid value",
        ),
        ("kubernetes", ["--env", "MKML_MAX_NUM_SEQS=1"], "ready", "best_of must be from 1 to 1"),
        ("kserve", ["--env", "MKML_MAX_NUM_SEQS=1"], "ready", "CrashLoopBackOff"),
        ("kubernetes", ["--gpu-type", "not a label"], "template", "nodeSelector: Invalid value"),
    ],
)
def test_a_failed_stage_says_why_and_removes_what_it_made(cluster, checkpoint, request, target, flags, stage, cause):
    file = cluster.file(checkpoint, f"fault-{request.node.callspec.indices['flags']}")
    error = cluster.run("submit", file, "--target", target, "--secret", "store", *flags, succeeds=False).stderr
    record = cluster.json("status", file)
    assert f"the {stage} stage failed" in error and cause in error
    assert record["status"] == "failed" and cause in record["failure"]
    until(lambda: cluster.is_clear_of(record["submission_id"]), "the objects to go")


def test_what_is_not_ours_is_never_replaced_and_a_keyed_service_is_checked(cluster, checkpoint):
    cluster.api.call("POST", "secrets", {"metadata": {"name": "key"}, "stringData": {"MKML_API_KEY": "open-sesame"}})
    cluster.api.call("POST", "configmaps", {"metadata": {"name": "taken"}, "data": {"theirs": "yes"}})
    submit = ["submit", cluster.file(checkpoint, "taken"), "--id", "taken", "--target", "kubernetes", "--no-profile"]
    submit += ["--secret", "store", "--secret", "key", "--api-key", "open-sesame"]
    assert "ConfigMap taken exists, and is not ours" in cluster.run(*submit, succeeds=False).stderr
    assert cluster.api.call("GET", "configmaps/taken")["data"] == {"theirs": "yes"}
    cluster.api.call("DELETE", "configmaps/taken")
    cluster.run(*submit)
    assert "401" in cluster.run("stress", "taken", "--stress-rounds", "1", succeeds=False).stdout
    cluster.run("teardown", "taken")


def test_a_rerun_applies_what_differs_and_its_failure_spares_a_live_or_protected_service(cluster, checkpoint):
    where = ["--target", "kubernetes", "--namespace", cluster.api.NAMESPACE]
    deploy = ["deploy", cluster.file(checkpoint, "live"), "--id", "live", *where, "--secret", "store"]
    cluster.run(*deploy, "--replicas", "2")
    assert "quantize: finished already" in cluster.run(*deploy).stderr
    assert cluster.api.call("GET", "deployments/live")["spec"]["replicas"] == 1
    cluster.api.call("DELETE", "services/live")
    assert "ready: finished in" in cluster.run(*deploy).stderr

    assert "ImagePullBackOff" in cluster.run(*deploy, "--image", "typo", succeeds=False).stderr
    assert cluster.json("status", "live", *where)["status"] == "deployed" and cluster.json("stress", "live")["passed"]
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
    until(lambda: cluster.is_clear_of("live"), "the objects to go")


@pytest.mark.parametrize("target", TARGETS)
def test_a_dry_run_needs_no_cluster_and_prints_gpu_pods_that_the_api_server_accepts(cluster, target):
    file = cluster.file("Ünï/24B_v0.1", "No", formatter={"memory_template": AWKWARD})
    flags = ["--target", target, "--dry-run", "--gpu-type", "NVIDIA-L40S", "--secret", "store", "--max-replicas", "4"]
    env = {name: value for name, value in cluster.env.items() if name != "MKML_DEVICE"} | {"KUBECONFIG": os.devnull}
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
        assert container["securityContext"]["readOnlyRootFilesystem"] and pod["securityContext"]["runAsNonRoot"]
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        assert [variables[name] for name in ("A", "B", "C", "MKML_DEVICE")] == ["on", "1e3", "$$(A)", "cuda"]
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
    assert probes == ["/health", "/health", "/health/live"]
