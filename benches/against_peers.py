#!/usr/bin/env python3
"""Times mkml, OpenVINO GenAI and llama.cpp on the same checkpoint, in alternating rounds, and compares their medians.

Needs `cargo build --release` and `pip install -r benches/requirements.txt`. Run it on an idle machine.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import statistics
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from workload import Workload

ROOT = Path(__file__).resolve().parent.parent
PROFILES = ["q4", "s0"]
# Each format's module, which is imported only if it runs.
PEERS = {"int4": "openvino_peer", "int8": "openvino_peer", "Q4_0": "llama_peer", "Q8_0": "llama_peer"}


def mkml_latency(args: argparse.Namespace, profile: str, work: Workload) -> float:
    flags = {
        "--device": "cpu",
        "--profile": profile,
        "--threads": args.threads,
        "--batch-sizes": work.clients,
        "--requests": work.clients,
        "--input-tokens": work.input_tokens,
        "--best-of": work.best_of,
        "--output-tokens": work.output_tokens,
    }
    command = [args.binary, "bench", args.repo, "--json", *(f"{flag}={value}" for flag, value in flags.items())]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env={**os.environ, "MKML_LOG": "warn"})
    return float(work.clients / json.loads(output.stdout)["latencies"][0]["throughput"])


def peer_latency(args: argparse.Namespace, name: str, work: Workload) -> float:
    """A peer's weights are converted once, and kept under target/peer."""
    peer = importlib.import_module(PEERS[name])
    model = ROOT / "target/peer" / args.repo.replace("/", "--") / name
    if not model.exists():
        unfinished = model.with_name(f"partial-{name}")
        model.parent.mkdir(parents=True, exist_ok=True)
        peer.export(args.repo, name, unfinished, args.threads)
        unfinished.rename(model)
    return float(peer.latency(model, work, args.threads))


def latency(args: argparse.Namespace, name: str, work: Workload) -> float | None:
    """None for a peer that fails. Each has a process of its own, so that a crash takes no other with it."""
    if name in PROFILES:
        return mkml_latency(args, name, work)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        timing = process.submit(peer_latency, args, name, work)
        if error := timing.exception():
            print(f"{name} has failed, and is left out: {error!r}", flush=True)
            return None
        return timing.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--binary", default=ROOT / "target/release/mkml")
    parser.add_argument("--formats", nargs="+", choices=[*PROFILES, *PEERS], default=[*PROFILES, *PEERS])
    numbers = {"rounds": 3, "clients": 1, "input-tokens": 1024, "best-of": 8, "output-tokens": 64}
    for name, default in {**numbers, "threads": len(os.sched_getaffinity(0))}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    work = Workload(args.clients, args.input_tokens, args.best_of, args.output_tokens)
    times: dict[str, list[float]] = {name: [] for name in args.formats}
    for _ in range(args.rounds):
        for name in list(times):
            if (seconds := latency(args, name, work)) is None:
                del times[name]
            else:
                times[name].append(seconds)
        print(", ".join(f"{name} {rounds[-1]:.2f} s" for name, rounds in times.items()), flush=True)
    medians = {name: statistics.median(rounds) for name, rounds in times.items() if rounds}
    fastest_peer = min((seconds for name, seconds in medians.items() if name in PEERS), default=None)
    for name, seconds in medians.items():
        print(f"median of {name}: {seconds:.2f} s")
        if fastest_peer and name in PROFILES:
            print(f"  {fastest_peer / seconds:.2f} times as fast as the fastest peer")


if __name__ == "__main__":
    main()
