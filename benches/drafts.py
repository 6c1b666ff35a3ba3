#!/usr/bin/env python3
"""Times a model with and without a drafter on role-play chats, in turn, and checks that the replies are the same.

It needs `cargo build --release`, and only Python's own library.
"""

import argparse
import contextlib
import json
import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from soak import ROOT, serving

CHATS = [json.loads(line) for line in (ROOT / "crates/pipeline/src/conversations.jsonl").read_text().splitlines()]
SERVERS = ["no drafter", "the scheduler's depth", "3 tokens"]
# Candidates, and clients.
WORKLOADS = [(1, 1), (8, 1), (8, 4)]
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


def chat(port: int, seed: int, best_of: int) -> Any:
    params = {"best_of": best_of, "temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0, "max_output_tokens": 64}
    body = CHATS[seed % len(CHATS)] | {"seed": seed, "generation_params": params}
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/chat", json.dumps(body).encode()) as response:
        return json.load(response)


def counters(port: int) -> dict[str, float]:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        lines = [line.split() for line in response.read().decode().splitlines()]
    return {line[0]: float(line[1]) for line in lines if line[0] in ("mkml_steps_total", DRAFTED, ACCEPTED)}


def run(port: int, seeds: range, best_of: int) -> tuple[dict[str, float], list[Any]]:
    """Sends the requests at once. Returns their figures, and their candidates."""
    before = counters(port)
    start = time.monotonic()
    with ThreadPoolExecutor(len(seeds)) as pool:
        answers = list(pool.map(lambda seed: chat(port, seed, best_of), seeds))
    figures = {"seconds": time.monotonic() - start, "decode": sum(answer["seconds"]["decode"] for answer in answers)}
    figures |= {name: total - before[name] for name, total in counters(port).items()}
    return figures, [answer["candidates"] for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("drafter", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--binary", default=ROOT / "target/release/mkml")
    args = parser.parse_args()

    plain = [args.binary, "serve", args.model, f"--submission={ROOT}/models/laptop.json", "--no-prefix-cache"]
    drafting = [*plain, f"--draft-model={args.drafter}"]
    print(
        "| Best of | Clients | Drafts | Speed | Speed of decoding | Passes | Drafted | Accepted |\n" + "|---" * 8 + "|"
    )
    with contextlib.ExitStack() as stack:
        commands = [plain, drafting, [*drafting, "--draft-tokens=3"]]
        ports = [stack.enter_context(serving(command, {}))[0] for command in commands]
        for best_of, clients in WORKLOADS:
            totals: list[Counter[str]] = [Counter() for _ in ports]
            for first in range(0, args.requests, clients):
                runs = [run(port, range(first, first + clients), best_of) for port in ports]
                for total, (figures, candidates) in zip(totals, runs, strict=True):
                    assert candidates == runs[0][1], "a drafter has changed a reply"
                    total.update(figures)
            base = totals[0]
            for name, total in zip(SERVERS[1:], totals[1:], strict=True):
                speeds = f"{base['seconds'] / total['seconds']:.2f} | {base['decode'] / total['decode']:.2f}"
                passes = total["mkml_steps_total"] / base["mkml_steps_total"]
                tokens = f"{total[DRAFTED]:.0f} | {total[ACCEPTED]:.0f}"
                print(f"| {best_of} | {clients} | {name} | {speeds} | {passes:.2f} | {tokens} |", flush=True)


if __name__ == "__main__":
    main()
