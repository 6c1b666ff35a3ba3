"""The soak's bursts: on every route, many requests at once that are each within the limits, and costly in memory."""

import contextlib
import http.client
import json
import random
import re
import select
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FLAGS = ["--kv-cache-size=250MB", "--served-model-name=m"]
MAX_GROWTH_MB = 1000
MAX_PROBE_SECONDS = 1.0
# A digit is a word and a token, which costs a tokenizer the most.
DIGITS = "".join(random.Random(1).choices("0123456789", k=4_000_000))


@dataclass
class Burst:
    name: str
    route: str
    body: dict[str, Any]
    clients: int
    # Every sequence is taken meanwhile, so the requests wait in the queue until their clients leave.
    waits: bool = False
    is_refused: bool = False

    def allows(self, outcomes: Counter[str]) -> bool:
        expected = {"400"} if self.is_refused else {"200", "queued"}
        return bool(expected & set(outcomes)) and set(outcomes) <= expected | {"429"}


def conversation(messages: list[str]) -> dict[str, Any]:
    history = [{"sender": "B", "message": message} for message in messages]
    return {"bot_name": "A", "user_name": "B", "chat_history": history}


def all_bursts() -> list[Burst]:
    dialogue = [{"role": "user", "content": DIGITS[:300]}] * 10_000
    amplified = conversation([DIGITS[:500]] * 20) | {"formatter": {"user_template": "{message}" * 32}}
    echo = {"prompt": DIGITS[:380], "echo": True, "n": 128, "logprobs": 20, "max_tokens": 0}
    return [
        Burst("long texts", "/tokenize", {"prompt": DIGITS[:260_000]}, 100),
        Burst("the longest texts", "/tokenize", {"prompt": DIGITS}, 6),
        Burst("the longest words", "/tokenize", {"prompt": "a" * 4_000_000}, 6),
        # SmolLM2's vocabulary lacks that byte, so the word cannot be tokenized in windows.
        Burst("unsplittable words", "/v1/completions", {"prompt": "\x04" + "~^" * 2_000_000}, 6, is_refused=True),
        Burst("many ids", "/detokenize", {"tokens": list(range(49_000)) * 12}, 40),
        Burst("huge messages", "/chat", conversation([DIGITS]), 40, waits=True),
        Burst("long histories", "/models/m/chat", conversation([DIGITS[:9]] * 10_000), 250, waits=True),
        Burst("huge texts", "/generate", {"text": DIGITS, "max_input_tokens": 99}, 60, waits=True),
        Burst("many instances", "/v1/models/m:predict", {"instances": [amplified] * 128}, 2, waits=True),
        Burst("long dialogues", "/v1/chat/completions", {"messages": dialogue}, 40, is_refused=True),
        Burst("ignored objects", "/v1/completions", {"prompt": "a", "x": [{"a": 0}] * 200_000}, 60, waits=True),
        Burst("unread echoes", "/v1/completions", echo, 40),
        Burst("unread streams", "/v1/completions", echo | {"stream": True}, 40),
    ]


def post(port: int, route: str, body: str) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.request("POST", route, body)
    return connection


def metric(port: int, pattern: str) -> float:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return sum(map(float, re.findall(rf"^mkml_{pattern} (\S+)$", text, re.M)))


def send(port: int, burst: Burst) -> Counter[str]:
    """Counts the statuses. No answer is read, and the clients leave once all have theirs, or a place in the queue."""
    body = json.dumps(burst.body, separators=(",", ":"))
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(burst.clients) as pool:
        if burst.waits:
            blocker = {"prompt": "a", "n": 128, "max_tokens": 64, "ignore_eos": True}
            for _ in range(20):
                stack.callback(post(port, "/v1/completions", json.dumps(blocker)).close)
        connections = list(pool.map(lambda _: post(port, burst.route, body), range(burst.clients)))
        for connection in connections:
            stack.callback(connection.close)
        held = None
        while burst.waits and held != (
            held := (metric(port, "request_memory_bytes"), metric(port, "requests_waiting"))
        ):
            time.sleep(3)
        outcomes: Counter[str] = Counter()
        for connection in connections:
            if burst.waits and not select.select([connection.sock], [], [], 0)[0]:
                outcomes["queued"] += 1
            else:
                outcomes[str(stack.enter_context(connection.getresponse()).status)] += 1
        return outcomes


def memory_mb(pid: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def slowest_probe(port: int, done: threading.Event) -> float:
    slowest = 0.0
    while not done.wait(0.05):
        start = time.monotonic()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status != 200:
                return float("inf")
        slowest = max(slowest, time.monotonic() - start)
    return slowest


def run(port: int, pid: int, await_idle: Callable[[], object]) -> None:
    idle_mb = memory_mb(pid, "VmRSS")
    print(f"idle: {idle_mb:.0f} MB resident. The growth below includes what the bursts touch of the KV cache")
    failures = []
    for burst in all_bursts():
        # This resets the peak.
        Path(f"/proc/{pid}/clear_refs").write_text("5")
        start = time.monotonic()
        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            probing = pool.submit(slowest_probe, port, done)
            try:
                statuses = send(port, burst)
                await_idle()
            finally:
                done.set()
        growth = memory_mb(pid, "VmHWM") - idle_mb
        print(
            f"{burst.route:22} {burst.clients:3} x {burst.name:18} {time.monotonic() - start:4.0f} s, peak "
            f"+{growth:4.0f} MB, slowest probe {probing.result():.2f} s, {dict(statuses)}",
            flush=True,
        )
        if growth > MAX_GROWTH_MB or probing.result() > MAX_PROBE_SECONDS or not burst.allows(statuses):
            failures.append(burst.name)
    if failures:
        raise SystemExit(f"these bursts took too much, or got a wrong status: {', '.join(failures)}")
