#!/usr/bin/env python3
"""Times mkml's download of a shard from a stand-in hub on loopback, beside one connection's.

The stand-in speaks TLS, offers HTTP/2 first, and limits each connection, as the hub's CDN does. Needs openssl.
"""

import argparse
import contextlib
import hashlib
import http.server
import os
import shutil
import ssl
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
COMMIT = "0" * 40
WEIGHTS = "model.safetensors"
PIECE_BYTES = 1 << 16


@dataclass
class Hub:
    """The files, and what their transfers have shown."""

    files: dict[str, bytes]
    bytes_per_second: float
    url: str = ""
    # A transfer of the weights sends nothing until this many are under way, or it has waited a while.
    awaited_transfers: int = 0
    transfers: int = 0
    most_transfers: int = 0
    protocols: set[str | None] = field(default_factory=set)
    first_request: float | None = None
    change: threading.Condition = field(default_factory=threading.Condition)

    def __post_init__(self) -> None:
        self.etags = {name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()}

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        with self.change:
            self.first_request = self.first_request or time.monotonic()
            self.transfers += 1
            self.most_transfers = max(self.most_transfers, self.transfers)
            self.change.notify_all()
            self.change.wait_for(lambda: self.most_transfers >= self.awaited_transfers, timeout=8)
        try:
            yield
        finally:
            with self.change:
                self.transfers -= 1


def handler(hub: Hub) -> type[http.server.BaseHTTPRequestHandler]:
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def setup(self) -> None:
            self.request.do_handshake()
            hub.protocols.add(self.request.selected_alpn_protocol())
            super().setup()

        def do_HEAD(self) -> None:
            name = self.path.rpartition("/")[2]
            self.send_response(200 if name in hub.files else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hub.etags.get(name, "none"))
            self.send_header("Content-Length", str(len(hub.files.get(name, b""))))
            self.end_headers()

        def do_GET(self) -> None:
            name = self.path.rpartition("/")[2]
            content = memoryview(hub.files[name])
            if asked := self.headers["Range"]:
                first, last = map(int, asked.removeprefix("bytes=").split("-"))
                content = content[first : last + 1]
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with hub.transfer() if name == WEIGHTS else contextlib.nullcontext():
                start = time.monotonic()
                for sent in range(0, len(content), PIECE_BYTES):
                    time.sleep(max(0, start + (sent + PIECE_BYTES) / hub.bytes_per_second - time.monotonic()))
                    self.wfile.write(content[sent : sent + PIECE_BYTES])

        def log_message(self, *_: Any) -> None:
            pass

    return Handler


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serving(hub: Hub, folder: Path) -> Iterator[Path]:
    """Gives the certificate to trust."""
    certificate = folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=stand-in"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    subprocess.run([*command, "-keyout", folder / "key.pem", "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, folder / "key.pem")
    tls.set_alpn_protocols(["h2", "http/1.1"])
    with Server(("127.0.0.1", 0), handler(hub)) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        hub.url = f"https://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield certificate
        server.shutdown()


def stand_in(tokenizer: Path, weight_bytes: int, bytes_per_second: float) -> Hub:
    """Its weights are noise, which mkml downloads and verifies before it finds that out."""
    files = {"config.json": (ROOT / "models/tiny/config.json").read_bytes(), "tokenizer.json": tokenizer.read_bytes()}
    return Hub(files | {WEIGHTS: os.urandom(weight_bytes)}, bytes_per_second)


def download_with_mkml(binary: str, hub: Hub, certificate: Path, folder: Path) -> float:
    """The seconds from its first request for the weights until it has them verified in the cache."""
    environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder), "MKML_CACHE": str(folder), "MKML_THREADS": "1"}
    environment |= {"SSL_CERT_FILE": str(certificate), "MKML_DEVICE": "cpu"}
    hub.first_request = None
    run = subprocess.run([binary, "inspect", "acme/tiny"], env=environment, capture_output=True, text=True)
    end = time.monotonic()
    kept = folder / "hub/models--acme--tiny/snapshots" / COMMIT / WEIGHTS
    if hub.first_request is None or not kept.exists() or kept.read_bytes() != hub.files[WEIGHTS]:
        raise SystemExit(f"mkml did not download the weights:\n{run.stderr}")
    return end - hub.first_request


def download_on_one_connection(hub: Hub, certificate: Path) -> float:
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
    start = time.monotonic()
    with opener.open(f"{hub.url}/{WEIGHTS}") as response, open(os.devnull, "wb") as sink:
        shutil.copyfileobj(response, sink)
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--megabytes", type=int, default=512, help="the shard's size (default: %(default)s)")
    parser.add_argument("--rate", type=float, default=10, help="each connection's MB/s (default: %(default)s)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        subprocess.run([ROOT / "scripts/make-checkpoint", ROOT / "models/tiny", folder / "tiny"], check=True)
        hub = stand_in(folder / "tiny/tokenizer.json", args.megabytes * 10**6, args.rate * 1e6)
        with serving(hub, folder) as certificate:
            one = download_on_one_connection(hub, certificate)
            ours = download_with_mkml(args.binary, hub, certificate, folder)
    print(f"one connection  {args.megabytes / one:6.1f} MB/s")
    print(
        f"mkml            {args.megabytes / ours:6.1f} MB/s on {hub.most_transfers} connections, {one / ours:.1f} times"
    )


if __name__ == "__main__":
    main()
