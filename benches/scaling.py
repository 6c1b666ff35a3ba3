#!/usr/bin/env python3
"""Shows how time and peak memory grow at ten times the clients, the candidates and the prompt."""

import json
import os
import subprocess
import sys
from pathlib import Path

BINARY = Path(__file__).resolve().parent.parent / "target/release/mkml"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADS = [(1, 8, 800), (4, 8, 800), (40, 8, 800), (1, 80, 800), (1, 8, 8000)]


def measure(clients: int, candidates: int, tokens: int) -> tuple[float, float]:
    """Seconds until every client has its replies, and peak resident MB."""
    flags = [f"--batch-sizes={clients}", f"--requests={clients}", f"--best-of={candidates}", f"--input-tokens={tokens}"]
    # Without the prompt cache, the memory in use is what the requests in flight hold.
    flags += ["--device=cpu", "--max-num-seqs=320", "--no-prefix-cache", "--json"]
    process = subprocess.Popen(
        [BINARY, "bench", MODEL, *flags], stdout=subprocess.PIPE, env=os.environ | {"MKML_LOG": "warn"}
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status or not process.stdout:
        sys.exit("mkml bench failed")
    return clients / json.load(process.stdout)["latencies"][0]["throughput"], usage.ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    subprocess.run([BINARY, "quantize", MODEL], check=True, stdout=subprocess.DEVNULL)
    print("clients  candidates  prompt  seconds  peak MB")
    for load in LOADS:
        print("{:7} {:11} {:7} {:8.2f} {:8.0f}".format(*load, *measure(*load)), flush=True)
