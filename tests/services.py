"""S3 and a Kubernetes control plane, as real programs on the loopback interface."""

import base64
import contextlib
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
from conftest import require, until

KEY_ID, SECRET_KEY = "loopback-key-id", "loopback-secret-key"


def program(name):
    path = shutil.which(name, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    require(path, name)
    return path


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def running(folder, name, *arguments):
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen([program(name), *arguments], cwd=folder, stdout=log, stderr=log)
    try:
        yield
    finally:
        process.kill()
        process.wait()


class S3:
    """seaweedfs, with the bucket `models`."""

    def __init__(self, folder, stack):
        identity = {"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET_KEY}]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = free_ports(len(names))
        flags = ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.ip.bind=127.0.0.1", "-s3.config=s3.json"]
        flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3.port.iceberg=0"]
        flags += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
        stack.enter_context(running(folder, "weed", "server", *flags))

        self.port, self.credentials = ports[0], {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        url, once = f"http://127.0.0.1:{self.port}", botocore.config.Config(retries={"max_attempts": 0})
        self.env = os.environ | self.credentials | {"AWS_ENDPOINT_URL": url, "AWS_REGION": "us-east-1"}
        self.client = boto3.Session(KEY_ID, SECRET_KEY, region_name="us-east-1").client(
            "s3", endpoint_url=url, config=once
        )
        until(self.make_bucket, "seaweedfs")

    def make_bucket(self):
        with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return self.client.create_bucket(Bucket="models")

    def keys(self, prefix):
        found = self.client.list_objects_v2(Bucket="models", Prefix=prefix).get("Contents", [])
        return sorted(entry["Key"].removeprefix(prefix) for entry in found)

    def read(self, key):
        return self.client.get_object(Bucket="models", Key=key)["Body"].read()

    def write(self, key, content):
        self.client.put_object(Bucket="models", Key=key, Body=content)


class ControlPlane:
    """etcd, the API server and the controllers. All that the server sends to pods goes to the socket `egress`."""

    GROUPS = {
        "customresourcedefinitions": "apis/apiextensions.k8s.io/v1",
        "deployments": "apis/apps/v1",
        "horizontalpodautoscalers": "apis/autoscaling/v2",
        "inferenceservices": "apis/serving.kserve.io/v1beta1",
        "ingresses": "apis/networking.k8s.io/v1",
        "jobs": "apis/batch/v1",
        "mutatingwebhookconfigurations": "apis/admissionregistration.k8s.io/v1",
        "poddisruptionbudgets": "apis/policy/v1",
        "podmonitors": "apis/monitoring.coreos.com/v1",
        "servingruntimes": "apis/serving.kserve.io/v1alpha1",
        "rolebindings": "apis/rbac.authorization.k8s.io/v1",
        "roles": "apis/rbac.authorization.k8s.io/v1",
    }
    UNSCOPED = ("customresourcedefinitions", "mutatingwebhookconfigurations", "namespaces", "nodes")
    NAMESPACE = "chat"

    def __init__(self, folder, egress, stack):
        etcd, peer, port = free_ports(3)
        self.folder, self.url = folder, f"https://127.0.0.1:{port}"
        flags = [f"--{kind}-client-urls=http://127.0.0.1:{etcd}" for kind in ("listen", "advertise")]
        flags += [f"--listen-peer-urls=http://127.0.0.1:{peer}", "--unsafe-no-fsync"]
        stack.enter_context(running(folder, "etcd", *flags))

        subprocess.run([program("openssl"), "genrsa", "-out", folder / "key.pem", "2048"], check=True)
        (folder / "tokens.csv").write_text('admin-token,admin,1,"system:masters"\noperator-token,operator,2\n')
        connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": str(egress)}}}
        selector = {"apiVersion": "apiserver.k8s.io/v1beta1", "kind": "EgressSelectorConfiguration"}
        selector["egressSelections"] = [{"name": "cluster", "connection": connection}]
        (folder / "egress.json").write_text(json.dumps(selector))
        flags = [f"--etcd-servers=http://127.0.0.1:{etcd}", f"--secure-port={port}", "--cert-dir=."]
        flags += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
        flags += ["--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-account-issuer=test"]
        flags += ["--service-account-key-file=key.pem", "--service-account-signing-key-file=key.pem"]
        flags += ["--egress-selector-config-file=egress.json", "--service-cluster-ip-range=198.51.100.0/24"]
        stack.enter_context(running(folder, "kube-apiserver", *flags))
        until((folder / "apiserver.key").exists, "the API server's certificate")
        self.tls = ssl.create_default_context(cafile=folder / "apiserver.crt")
        until(lambda: self.request("GET", "readyz"), "the API server")

    def start_controllers(self, stack):
        """Only once the custom types exist, which the garbage collector would take half a minute to notice."""
        names = (
            "deployment,replicaset,job,garbagecollector,endpoint,endpointslice,serviceaccount,horizontalpodautoscaling"
        )
        flags = [f"--kubeconfig={self.kubeconfig('admin')}", f"--controllers={names}"]
        flags += ["--horizontal-pod-autoscaler-sync-period=1s", "--kube-api-qps=200"]
        stack.enter_context(
            running(self.folder, "kube-controller-manager", *flags, "--leader-elect=false", "--secure-port=0")
        )

    def kubeconfig(self, user):
        authority = base64.b64encode((self.folder / "apiserver.crt").read_bytes()).decode()
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": self.url, "certificate-authority-data": authority}}],
            "users": [{"name": user, "user": {"token": f"{user}-token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
        }
        (self.folder / user).write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))
        return str(self.folder / user)

    def request(self, method, path, body=None, kind="json"):
        headers = {"Authorization": "Bearer admin-token", "Content-Type": f"application/{kind}"}
        # The server reads an applied object as YAML, which has no surrogate pairs, and more line ends than JSON.
        text = re.sub(
            r"[\x7f-\x9f\u2028\u2029]", lambda found: json.dumps(found[0])[1:-1], json.dumps(body, ensure_ascii=False)
        )
        request = urllib.request.Request(f"{self.url}/{path}", body and text.encode(), headers, method=method)
        try:
            return urllib.request.urlopen(request, context=self.tls).read()
        except urllib.error.HTTPError as error:
            raise OSError(error.code, error.read().decode()) from None

    def call(self, method, resource, body=None, kind="json"):
        """`resource` is a plural, and perhaps a name and more."""
        plural = resource.split("/")[0].split("?")[0]
        scope = "" if plural in self.UNSCOPED else f"namespaces/{self.NAMESPACE}/"
        return json.loads(self.request(method, f"{self.GROUPS.get(plural, 'api/v1')}/{scope}{resource}", body, kind))

    def apply(self, body, query=""):
        resource = f"{body['kind'].lower()}s/{body['metadata']['name']}?fieldManager=test&fieldValidation=Strict"
        return self.call("PATCH", resource + query, body, "apply-patch+yaml")

    def list(self, plural, instance=None):
        return self.call("GET", plural + (f"?labelSelector=app.kubernetes.io/instance={instance}" if instance else ""))[
            "items"
        ]
