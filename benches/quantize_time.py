#!/usr/bin/env python3
"""Times `mkml quantize` to q4, calibration included, and llama.cpp's quantizing of the same weights to Q4_K_M.

Needs `cargo build --release` and `pip install -r benches/requirements.txt`. Run it on an idle machine.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import llama_peer
import to_gguf

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--binary", default=ROOT / "target/release/mkml")
    args = parser.parse_args()

    llama_peer.start()
    with tempfile.TemporaryDirectory() as folder:
        # This also downloads the checkpoint. It counts for neither side.
        to_gguf.convert(args.repo, Path(folder, "f16.gguf"))
        start = time.perf_counter()
        llama_peer.quantize(Path(folder, "f16.gguf"), Path(folder, "out.gguf"), "Q4_K_M", len(os.sched_getaffinity(0)))
        middle = time.perf_counter()
        subprocess.run([args.binary, "quantize", args.repo, "--device=cpu", f"--out={folder}/out"], check=True)
        print(f"mkml q4 {time.perf_counter() - middle:.1f} s, llama.cpp Q4_K_M {middle - start:.1f} s")


if __name__ == "__main__":
    main()
