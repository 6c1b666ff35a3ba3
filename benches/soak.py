#!/usr/bin/env python3
"""Overloads a server that has a tiny KV cache, with good requests, bad ones and clients that leave.

It fails unless every accepted request is answered once, the cache empties, and memory stays flat. Then come the bursts
of bursts.py. With --host-cache or --fault it runs on a GPU, such as that of scripts/with-gpusim, which --fault makes
fail part-way. It needs only Python's own library.
"""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import bursts

ROOT = Path(__file__).resolve().parent.parent
TINY = ROOT / "crates/mkml/tests/stored/v1/q4"
LIMITS = ["--kv-cache-size=512KB", "--max-num-seqs=16", "--max-queued-requests=8", "--max-num-batched-tokens=128"]
INVALID = [b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": 5}', b'{"prompt": "a", "max_tokens": 999999}', b"[" * 100_000]
GAUGES = ["requests_running", "requests_waiting", "kv_cache_usage", "request_memory_bytes"]
STAGES = 10
ALLOWED_GROWTH = 1.1


def draw(rng: random.Random) -> tuple[str, dict[str, Any]]:
    """A route and a body. Texts often share their start, so that the prompt cache is used and evicted."""
    text = rng.choice(["Once upon a time, ", "It was é 你好 👩 ", "x"]) * rng.randrange(1, 9) + str(rng.random())
    n, tokens, stop = rng.randrange(1, 5), rng.randrange(1, 40), rng.choice([[], ["\n"], ["e", "ab"]])
    history = [{"sender": rng.choice("AB"), "message": text}] * rng.randrange(1, 30)
    params = {"best_of": n, "max_output_tokens": tokens, "max_input_tokens": 300}
    bodies: list[tuple[str, dict[str, Any]]] = [
        ("/chat", {"bot_name": "A", "user_name": "B", "chat_history": history, "generation_params": params}),
        ("/generate", {"text": text, "num_samples": n, "max_tokens": tokens, "stop": stop}),
        ("/v1/completions", {"prompt": text, "best_of": n, "max_tokens": tokens, "stop": stop, "logprobs": 2}),
        ("/v1/completions", {"prompt": text, "n": n, "max_tokens": tokens, "stop": stop, "stream": True}),
        ("/v1/completions", {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 0}),
    ]
    return rng.choice(bodies)


def exchange(port: int, seed: int) -> str:
    """Sends one request, and names its outcome."""
    rng, connection = random.Random(seed), http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    (route, body), fate = draw(rng), rng.random()
    try:
        connection.request("POST", route, rng.choice(INVALID) if fate < 0.1 else json.dumps(body))
        if 0.1 <= fate < 0.25:
            time.sleep(rng.random() / 50)
            return "left"
        response = connection.getresponse()
        content = response.read().decode()
    finally:
        connection.close()
    if response.status == 429:
        time.sleep(0.05)
    if response.status != 200:
        return "wrongly refused" if response.status == 400 and fate >= 0.1 else str(response.status)
    if not body.get("stream"):
        return "200" if json.loads(content) and fate >= 0.1 else "wrongly accepted"
    if 'data: {"error"' in content:
        return "500"
    is_whole = len(re.findall('"finish_reason":"', content)) == body["n"] and content.count("data: [DONE]\n") == 1
    return "200" if is_whole else "a broken stream"


def get(port: int, route: str) -> tuple[int, str]:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", route)
    response = connection.getresponse()
    return response.status, response.read().decode()


def await_idle(port: int) -> str:
    for _ in range(600):
        metrics = get(port, "/metrics")[1]
        if all(f"\nmkml_{gauge} 0.0\n" in metrics for gauge in GAUGES):
            return metrics
        time.sleep(0.1)
    raise SystemExit(f"the server still holds something:\n{metrics}")


def soak(args: argparse.Namespace, port: int, pid: int) -> None:
    outcomes: Counter[str] = Counter()
    resident, start = [], time.monotonic()
    with ThreadPoolExecutor(args.clients) as pool:
        for stage in range(STAGES):
            outcomes.update(pool.map(lambda seed: exchange(port, seed), range(stage, args.requests, STAGES)))
            metrics = await_idle(port)
            resident.append(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6)
    print(f"{args.requests} requests in {time.monotonic() - start:.0f} s: {dict(sorted(outcomes.items()))}")
    print("resident MB after each tenth:", *(f"{size:.1f}" for size in resident))

    counted = re.findall(
        r'^mkml_requests_total\{route="/(?:chat|generate|v1/completions)",status="(\d+)"\} (\d+)', metrics, re.M
    )
    answered, recorded = (
        sum(int(count) for status, count in counted if status == "200"),
        sum(int(count) for _, count in counted),
    )
    host_hits = int(re.findall(r'^mkml_cache_hit_tokens_total\{tier="host"\} (\d+)', metrics, re.M)[0])
    print(f"the server recorded {recorded} requests, {answered} answers, and {host_hits} tokens from the host cache")
    expected = {"200", "400", "429", "left"} | ({"500", "503"} if args.fault else set())
    checks = {
        f"the outcomes should be {sorted(expected)}": set(outcomes) == expected,
        # A client that left may have been answered, or never have been read.
        "each answer should be counted once": 0 <= answered - outcomes["200"] <= outcomes["left"],
        "each request should be counted once": 0 <= args.requests - recorded <= outcomes["left"],
        "memory should stay flat": resident[-1] <= ALLOWED_GROWTH * resident[STAGES // 2 - 1],
        "the host cache should be hit if it is on": args.host_cache == (host_hits > 0),
        "the probe should tell the truth": get(port, "/health/live")[0] == (503 if args.fault else 200),
    }
    if failures := [check for check, holds in checks.items() if not holds]:
        raise SystemExit("\n".join(failures))


@contextlib.contextmanager
def serving(command: list[Any], variables: dict[str, str]) -> Iterator[tuple[int, int]]:
    """Gives a ready server's port and process id, and expects it to drain cleanly."""
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            [*command, "--port=0"], stderr=log, env=os.environ | {"MKML_LOG": "info"} | variables
        ) as server,
    ):
        try:
            while " ready\n" not in (text := Path(log.name).read_text()):
                if server.poll() is not None:
                    raise SystemExit(Path(log.name).read_text())
                time.sleep(0.1)
            yield int(re.findall(r"listening on .*:(\d+)", text)[0]), server.pid
        finally:
            server.terminate()
    if server.returncode:
        raise SystemExit(server.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=ROOT / "target/release/mkml")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--fault", type=int, metavar="STEP", help="the decode step at which the simulated GPU fails")
    parser.add_argument("--host-cache", action="store_true")
    parser.add_argument(
        "--burst-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with a real tokenizer"
    )
    args = parser.parse_args()
    device = {"MKML_DEVICE": "cuda" if args.fault or args.host_cache else "cpu"}
    if args.fault:
        device["GPUSIM_FAIL"] = f"replay:{args.fault}"
    if args.host_cache:
        device["MKML_HOST_CACHE_SIZE"] = "512KB"
    if args.requests:
        with serving([args.binary, "serve", TINY, "--no-autotune", *LIMITS], device) as (port, pid):
            soak(args, port, pid)
    if device["MKML_DEVICE"] == "cpu":
        with serving([args.binary, "serve", args.burst_model, *bursts.FLAGS], device) as (port, pid):
            bursts.run(port, pid, lambda: await_idle(port))


if __name__ == "__main__":
    main()
