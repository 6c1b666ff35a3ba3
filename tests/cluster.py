"""A cluster with S3, for the tests that deploy."""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, mkml, until
from kserve import KServe
from node import IMAGE, Node
from services import S3, SECRET_KEY, ControlPlane

PLURALS = ["inferenceservices", "deployments", "services", "horizontalpodautoscalers", "jobs", "configmaps", "pods"]
PLURALS += ["poddisruptionbudgets"]
AWKWARD = "$(HOME) $$ {{x}} \"q\" 'yes': #no\n---\n\t é\u2028\x85👩 \\n\r\n  {memory} "
CUSTOM_TYPES = [
    ("serving.kserve.io/v1beta1", "InferenceService", "MKML_KSERVE_CRD"),
    ("serving.kserve.io/v1alpha1", "ServingRuntime", "MKML_KSERVE_RUNTIME_CRD"),
    ("monitoring.coreos.com/v1", "PodMonitor", None),
]
SHORT = {"max_input_tokens": 256, "max_output_tokens": 8, "best_of": 2}


def custom_type(api_version, kind, variable=None):
    """A bare schema, or the real one if `variable` names its file."""
    if path := variable and os.environ.get(variable):
        schema = yaml.load(Path(path).read_text(), yaml.CSafeLoader)
        schema["spec"].pop("conversion", None)
        return schema
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": anything, "subresources": {"status": {}}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [served]}
    return {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}


def example(words):
    """The manual's YAML that has these."""
    blocks = re.findall("```yaml\n(.*?)```", (ROOT / "docs/kubernetes.md").read_text(), re.S)
    return next(block for block in blocks if words in block)


class Cluster:
    """mkml gets only the role that the manual gives it, in a namespace that admits only restricted pods."""

    def __init__(self, folder, stack):
        # A socket's path must be short.
        egress = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "egress"
        self.s3, self.api, self.folder = S3(folder, stack), ControlPlane(folder, egress, stack), folder
        api, labels = self.api, {"pod-security.kubernetes.io/enforce": "restricted"}
        api.call("POST", "namespaces", {"metadata": {"name": api.NAMESPACE, "labels": labels}})
        api.call("POST", "secrets", {"metadata": {"name": "store"}, "stringData": self.s3.credentials})
        api.apply(yaml.safe_load(example("kind: Role")))
        binding = {"subjects": [{"kind": "User", "name": "operator"}], "roleRef": {"kind": "Role", "name": "mkml"}}
        api.call("POST", "rolebindings", {"metadata": {"name": "mkml"}} | binding)
        for api_version, kind, variable in CUSTOM_TYPES:
            api.call("POST", "customresourcedefinitions", custom_type(api_version, kind, variable))
            until(lambda kind=kind: api.list(f"{kind.lower()}s") == [], "the custom type")
        api.start_controllers(stack)
        self.kserve = KServe(api, stack)
        self.node = Node(api, folder, egress, stack, {"inferenceservices": self.kserve.reconcile})
        self.env = self.s3.env | {"KUBECONFIG": api.kubeconfig("operator"), "MKML_STORE": "s3://models/all"}
        self.env |= {"MKML_NAMESPACE": api.NAMESPACE, "MKML_IMAGE": IMAGE}

    def upload(self, folder):
        """Pods cannot see this machine's folders."""
        prefix = f"checkpoints/{folder.parent.name}/{folder.name}"
        if not self.s3.keys(f"{prefix}/"):
            for path in folder.iterdir():
                self.s3.write(f"{prefix}/{path.name}", path.read_bytes())
        return f"s3://models/{prefix}"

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

    def pods(self, name):
        """The uids of those that are to stay."""
        owns = [pod["metadata"] for pod in self.api.list("pods", name)]
        return {own["uid"] for own in owns if "deletionTimestamp" not in own}

    def is_clear_of(self, name):
        return not any(self.api.list(plural, name) for plural in PLURALS)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("cluster"), stack)


@pytest.fixture(scope="module")
def stored(shared_cluster, checkpoint):
    return shared_cluster.upload(checkpoint)


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.kserve.release, shared_cluster.node.taints, shared_cluster.node.room = 16, [], None
    shared_cluster.node.shortage = "memory"
    return shared_cluster
