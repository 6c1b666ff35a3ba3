"""Runs the stages of scripts/gpu-report, each within its time. It needs only Python's own library."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_results import FINISHED, Results, Verdict
from gpu_stages import PART_SECONDS, ROOT, Settings, Stage, parts
from gpu_tables import report

# A stage may take this many times its allowance, at the cost of the part's last stages.
OVERRUN = 2.0
# The process groups of the stages under way.
RUNNING: set[int] = set()


def environment() -> dict[str, str]:
    """The stages' variables. The parts share a cache of their own, so only the very first start is cold."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # NVRTC often comes only with Python's packages.
    nvrtc = [
        str(library.parent) for folder in sys.path for library in Path(folder).glob("nvidia/*/lib/libnvrtc.so.1[23]")
    ]
    return os.environ | {
        "MKML_CACHE": os.environ.get("KERNEL_CACHE") or str(user_cache / "mkml-gpu-report"),
        "MKML_DEVICE": "cuda",
        "MKML_LOG": "error,mkml=info,mkml_server=warn,mkml_core::jobs=debug",
        "LD_LIBRARY_PATH": ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *nvrtc])),
        "PYTHONUNBUFFERED": "1",
    }


def run(stage: Stage, results: Results, pace: float, deadline: float) -> Verdict:
    start = time.monotonic()
    if reason := stage.obstacle(results):
        return Verdict(f"not run: {reason}")
    allowance = pace * stage.seconds
    if deadline - start < allowance / 2:
        return Verdict(f"not run for want of time. STAGES={stage.name} runs it, and MINUTES allows more", is_fault=True)
    print(stage.name, file=sys.stderr, flush=True)
    with results.path(stage.name, "out").open("w") as out, results.path(stage.name, "log").open("w") as log:
        # In a group of its own, so that a server that the stage has started does not outlive it on the card.
        process = subprocess.Popen(stage.command, stdout=out, stderr=log, env=environment(), start_new_session=True)
    RUNNING.add(process.pid)
    try:
        status = FINISHED if process.wait(min(OVERRUN * allowance, deadline - start)) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        status = "ran out of time"
    kill(process.pid)
    process.wait()
    return Verdict(status, time.monotonic() - start, is_fault=status != FINISHED)


def kill(group: int) -> None:
    RUNNING.discard(group)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def interrupt(number: int, _frame: object) -> None:
    for group in list(RUNNING):
        kill(group)
    sys.exit(128 + number)


def run_part(part: list[list[Stage]], settings: Settings, results: Results) -> bool:
    """Whether no stage was at fault. The report is written after each stage, so a run that is cut short leaves one."""
    pace = 60 * settings.minutes / PART_SECONDS
    deadline = time.monotonic() + 60 * settings.minutes - 5
    is_sound = True
    for together in part:
        stages = [stage for stage in together if settings.wants(stage.name)]
        for stage in stages:
            results.forget(stage.name)
        with ThreadPoolExecutor() as pool:
            verdicts = list(pool.map(lambda stage: run(stage, results, pace, deadline), stages))
        for stage, verdict in zip(stages, verdicts, strict=True):
            results.verdicts[stage.name] = verdict
            is_sound &= not verdict.is_fault
            results.save(report(results, settings))
    return is_sound


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-report", description="Measures mkml on this machine's GPU.")
    # A release archive has the binary at its root.
    usual = ROOT / "mkml" if (ROOT / "mkml").is_file() else ROOT / "target/release/mkml"
    parser.add_argument("binary", nargs="?", type=Path, default=usual)
    parser.add_argument("out", nargs="?", type=Path, default=os.environ.get("OUT") or "gpu-report")
    parser.add_argument("--part", choices=["1", "2", "3", "all"], help="default: 1, or with STAGES all")
    args = parser.parse_args()
    if not os.access(args.binary, os.X_OK):
        parser.error(f"there is no binary at {args.binary}. Run cargo build --release, or give its path")
    args.part = args.part or ("all" if os.environ.get("STAGES") else "1")
    return args


def main() -> None:
    args = parse_arguments()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    settings = Settings.from_environment(args.binary.resolve())
    with tempfile.TemporaryDirectory() as scratch:
        results = Results(args.out, Path(scratch, "results"), settings.identity())
        numbered = enumerate(parts(settings, results, Path(scratch)), start=1)
        chosen = [part for number, part in numbered if args.part in ("all", str(number))]
        if not any(settings.wants(stage.name) for part in chosen for together in part for stage in together):
            sys.exit("STAGES matches no stage of that part")
        outcomes = [run_part(part, settings, results) for part in chosen]
        print(report(results, settings))
    print(f"wrote report.md and results.tar.gz in {args.out}", file=sys.stderr)
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
