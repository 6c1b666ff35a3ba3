"""Plays the parts that a control plane lacks: a node with its network, and KServe's controller."""

import base64
import contextlib
import itertools
import json
import os
import re
import socket
import socketserver
import subprocess
import threading
import urllib.request

from conftest import BINARY

IMAGE = "mkml:test"
# How this machine reaches the hub, as a node's own settings would give it.
NETWORK = {name: value for name, value in os.environ.items() if re.match("HF_|SSL_CERT|.*_PROXY$", name.upper())}


def splice(source, sink):
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 16):
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)


class Container:
    """The pod's own command, arguments and variables. Its mounts are folders, and its port is on loopback."""

    def __init__(self, api, pod, folder):
        container, volumes = pod["spec"]["containers"][0], {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            (folder / mount["name"]).mkdir(parents=True)
            if source := volumes[mount["name"]].get("configMap"):
                for name, text in api.call("GET", f"configmaps/{source['name']}")["data"].items():
                    (folder / mount["name"] / name).write_bytes(text.encode())

        def placed(text):
            for mount in container["volumeMounts"]:
                text = re.sub(f"^{mount['mountPath']}", str(folder / mount["name"]), text)
            return text.replace("$$", "$")

        env = dict(NETWORK)
        for source in container.get("envFrom", []):
            secret = api.call("GET", f"secrets/{source['secretRef']['name']}")["data"]
            env |= {name: base64.b64decode(value).decode() for name, value in secret.items()}
        env |= {variable["name"]: placed(variable["value"]) for variable in container["env"]}
        assert container["command"] == ["mkml"]
        local = {"0.0.0.0": "127.0.0.1"} | {str(port["containerPort"]): "0" for port in container.get("ports", [])}
        arguments = [local.get(argument) or placed(argument) for argument in container["args"]]
        self.log, self.probe = folder / "log", container.get("readinessProbe")
        with self.log.open("w") as log:
            self.process = subprocess.Popen([BINARY, *arguments], env=env, cwd="/", stdout=log, stderr=log)

    def port(self):
        found = re.search(r"listening on http://127.0.0.1:(\d+)", self.log.read_text())
        return found and int(found[1])

    def is_ready(self):
        with contextlib.suppress(OSError):
            if self.probe and self.port():
                return (
                    urllib.request.urlopen(f"http://127.0.0.1:{self.port()}{self.probe['httpGet']['path']}").status
                    == 200
                )
        return False


class Node:
    def __init__(self, api, folder, egress, stack):
        self.api, self.folder, self.stopping = api, folder, threading.Event()
        # By pod uid. An address is only a name that the egress socket knows: nothing is ever sent to one.
        self.containers, self.addresses, self.hosts = {}, {}, itertools.count(1)
        self.exit_codes = []
        api.call("POST", "nodes", {"metadata": {"name": "node"}})
        network = socketserver.ThreadingUnixStreamServer(str(egress), lambda client, *_: self.connect(client))
        network.daemon_threads = True
        threading.Thread(target=network.serve_forever, daemon=True).start()
        loop = threading.Thread(target=self.run)
        loop.start()
        stack.callback(lambda: (self.stopping.set(), loop.join(), network.shutdown()))

    def connect(self, client):
        address = client.recv(4096).split()[1].decode()
        uid = next((uid for uid, own in self.addresses.items() if address == f"{own}:8080"), None)
        with (
            contextlib.suppress(OSError, KeyError),
            socket.create_connection(("127.0.0.1", self.containers[uid].port())) as pod,
        ):
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=splice, args=(client, pod), daemon=True).start()
            splice(pod, client)

    def run(self):
        try:
            while not self.stopping.wait(0.2):
                for plural, reconcile in [("inferenceservices", self.expand), ("pods", self.tend)]:
                    for item in self.api.list(plural):
                        # An object may change or go between a read and a write, and the next round sees that.
                        with contextlib.suppress(OSError):
                            reconcile(item)
        finally:
            for container in self.containers.values():
                container.process.kill()

    def tend(self, pod):
        name, uid, spec = pod["metadata"]["name"], pod["metadata"]["uid"], pod["spec"]["containers"][0]
        if "nodeName" not in pod["spec"]:
            return self.api.call(
                "POST", f"pods/{name}/binding", {"metadata": {"name": name}, "target": {"name": "node"}}
            )
        if "deletionTimestamp" in pod["metadata"]:
            if container := self.containers.pop(uid, None):
                container.process.terminate()
                self.exit_codes.append(container.process.wait())
            return self.api.call("DELETE", f"pods/{name}?gracePeriodSeconds=0")
        status = {"name": spec["name"], "image": spec["image"], "imageID": "", "ready": False, "restartCount": 0}
        phase, state = "Pending", {"waiting": {"reason": "ImagePullBackOff", "message": f"no image {spec['image']}"}}
        if spec["image"] == IMAGE:
            if uid not in self.containers:
                self.containers[uid] = Container(self.api, pod, self.folder / uid)
                self.addresses[uid] = f"192.0.2.{next(self.hosts)}"
            container, phase, state = self.containers[uid], "Running", {"running": {}}
            status["ready"], code = container.is_ready(), container.process.poll()
            if code is not None:
                state = {
                    "terminated": {"exitCode": code, "reason": "Error", "message": container.log.read_text()[-2048:]}
                }
                if pod["spec"]["restartPolicy"] == "Never":
                    phase = "Failed" if code else "Succeeded"
                else:
                    status["lastState"], state = state, {"waiting": {"reason": "CrashLoopBackOff"}}
        ready = {"type": "Ready", "status": str(status["ready"])}
        report = {"phase": phase, "podIP": self.addresses.get(uid), "conditions": [ready]}
        report["containerStatuses"] = [status | {"state": state}]
        return self.api.call("PATCH", f"pods/{name}/status", {"status": report}, "merge-patch+json")

    def expand(self, service):
        """What KServe makes of an InferenceService in its raw mode."""
        own, spec = service["metadata"], json.loads(json.dumps(service["spec"]["predictor"]))
        labels, replicas, _ = spec.pop("labels"), spec.pop("minReplicas"), spec.pop("maxReplicas")
        owner = {key: service[key] for key in ("apiVersion", "kind")} | {"name": own["name"], "uid": own["uid"]}
        metadata = {"name": f"{own['name']}-predictor", "labels": own["labels"], "ownerReferences": [owner]}
        selector = {"app": f"isvc.{metadata['name']}"}
        deployment = {
            "replicas": 0 if own["annotations"]["serving.kserve.io/stop"] == "true" else replicas,
            "selector": {"matchLabels": selector},
            "template": {"metadata": {"labels": labels | selector}, "spec": spec},
        }
        ports = [{"port": 80, "targetPort": spec["containers"][0]["ports"][0]["containerPort"]}]
        self.api.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment})
        self.api.apply(
            {
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": metadata,
                "spec": {"selector": selector, "ports": ports},
            }
        )
