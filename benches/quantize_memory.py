#!/usr/bin/env python3
"""Measures the peak memory of `mkml quantize` at Mistral-Small-24B's widths, for several numbers of layers.

Needs `cargo build --release`, and 1.5 GB of temporary disk for each layer.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, nargs="*", default=[2, 20])
    parser.add_argument("--binary", default=ROOT / "target/release/mkml")
    parser.add_argument("--profile", default="q4")
    args = parser.parse_args()

    for layers in args.layers:
        with tempfile.TemporaryDirectory() as folder:
            make = [ROOT / "scripts/make-checkpoint", ROOT / "models/mistral-small-24b", Path(folder, "in")]
            subprocess.run([*make, f"--layers={layers}"], check=True)
            flags = ["--device=cpu", f"--profile={args.profile}", f"--out={folder}/out"]
            start, run = time.perf_counter(), subprocess.Popen([args.binary, "quantize", f"{folder}/in", *flags])
            _, status, usage = os.wait4(run.pid, 0)
            if status:
                raise SystemExit("mkml quantize failed")
            seconds = time.perf_counter() - start
            print(
                f"{layers} layers: {usage.ru_maxrss * 1024 / 1e9:.2f} GB resident at most, {seconds:.0f} s", flush=True
            )


if __name__ == "__main__":
    main()
