"""Plays the parts that a control plane lacks: the scheduler, and a node with its kubelet and its network."""

import base64
import contextlib
import itertools
import os
import re
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request

from conftest import BINARY

IMAGE = "mkml:test"
# Its first pull fails.
FLAKY_IMAGE = "mkml:flaky"
# As on AKS's GPU pools.
TAINT = {"key": "sku", "value": "gpu", "effect": "NoSchedule"}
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


def tolerates(pod, taint):
    return any(
        own.get("key") == taint["key"]
        and own.get("effect", taint["effect"]) == taint["effect"]
        and (own["operator"] == "Exists" or own.get("value") == taint["value"])
        for own in pod["spec"].get("tolerations", [])
    )


def has_ended(pod):
    return pod["status"]["phase"] in ("Failed", "Succeeded")


class Network(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    # A Unix socket refuses connections past its backlog, and a stress test opens many at once.
    request_queue_size = 128


class Node:
    """`controllers` are run in turn with it. A test may set `taints`, `room` for pods, and `evictions` that are due
    for a `shortage`."""

    def __init__(self, api, folder, egress, stack, controllers):
        self.api, self.folder, self.stopping, self.controllers = api, folder, threading.Event(), controllers
        # By pod uid. An address is only a name that the egress socket knows: nothing is ever sent to one.
        self.containers, self.addresses, self.hosts = {}, {}, itertools.count(1)
        self.exit_codes, self.first_pulls = [], {}
        self.taints, self.room, self.evictions, self.shortage = [], None, 0, "memory"
        api.call("POST", "nodes", {"metadata": {"name": "node"}})
        network = Network(str(egress), lambda client, *_: self.connect(client))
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
                for plural, reconcile in [*self.controllers.items(), ("pods", self.tend)]:
                    for item in self.api.list(plural):
                        # An object may change or go between a read and a write, and the next round sees that.
                        with contextlib.suppress(OSError):
                            reconcile(item)
        finally:
            for container in self.containers.values():
                container.process.kill()

    def report(self, pod, **status):
        self.api.call("PATCH", f"pods/{pod['metadata']['name']}/status", {"status": status}, "merge-patch+json")

    def schedule(self, pod):
        name = pod["metadata"]["name"]
        bound = [other for other in self.api.list("pods") if "nodeName" in other["spec"] and not has_ended(other)]
        if not all(tolerates(pod, taint) for taint in self.taints):
            cause = "1 node(s) had untolerated taint {sku: gpu}"
        elif self.room is not None and len(bound) >= self.room:
            cause = "1 Insufficient nvidia.com/gpu"
        else:
            binding = {"metadata": {"name": name}, "target": {"name": "node"}}
            return self.api.call("POST", f"pods/{name}/binding", binding)
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
        return self.report(pod, conditions=[condition | {"message": f"0/1 nodes are available: {cause}"}])

    def pull(self, uid, image):
        """The state of a container whose image has not come. One failure starts the back-off, here a shorter one."""
        seconds = time.monotonic() - self.first_pulls.setdefault(uid, time.monotonic())
        if image == IMAGE or (image == FLAKY_IMAGE and seconds > 1.5):
            return None
        reference = f"registry.test/{image}"
        cause = "failed to do request: i/o timeout" if image == FLAKY_IMAGE else f"{reference}: not found"
        cause = f'failed to pull and unpack image "{reference}": failed to resolve reference "{reference}": {cause}'
        if seconds < 0.3:
            return {"waiting": {"reason": "ErrImagePull", "message": cause}}
        message = f'Back-off pulling image "{image}": ErrImagePull: {cause}'
        return {"waiting": {"reason": "ImagePullBackOff", "message": message}}

    def evict(self, pod, status):
        """As for a node's shortage: the pod stays, as one that has failed."""
        # Long ago, which spares the test the 10 s that a Job waits before it tries again.
        end = {"exitCode": 137, "reason": "Error", "finishedAt": "2020-01-01T00:00:00Z"}
        disruption = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
        statuses = [status | {"state": {"terminated": end}}]
        why = {"reason": "Evicted", "message": f"The node was low on resource: {self.shortage}. "}
        self.report(pod, phase="Failed", conditions=[disruption], containerStatuses=statuses, **why)
        self.evictions -= 1

    def tend(self, pod):
        name, uid, spec = pod["metadata"]["name"], pod["metadata"]["uid"], pod["spec"]["containers"][0]
        if "nodeName" not in pod["spec"]:
            return self.schedule(pod)
        if "deletionTimestamp" in pod["metadata"]:
            if container := self.containers.pop(uid, None):
                container.process.terminate()
                self.exit_codes.append(container.process.wait())
            if not has_ended(pod):
                self.report(pod, phase="Failed", conditions=[{"type": "Ready", "status": "False"}])
            return self.api.call("DELETE", f"pods/{name}?gracePeriodSeconds=0")
        if has_ended(pod):
            return None
        status = {"name": spec["name"], "image": spec["image"], "imageID": "", "ready": False, "restartCount": 0}
        if self.evictions:
            return self.evict(pod, status)
        phase, state = "Pending", self.pull(uid, spec["image"])
        if not state:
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
        statuses = [status | {"state": state}]
        return self.report(
            pod, phase=phase, podIP=self.addresses.get(uid), conditions=[ready], containerStatuses=statuses
        )
