"""The parts of scripts/gpu-report, and the command of each stage."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_results import Results

ROOT = Path(__file__).resolve().parent.parent
PART_SECONDS = 480
OPTIMIZATIONS = ["wgmma", "run-ahead", "kernel-overlap", "prefetch", "evict-first", "deep-stages"]
# Measured on role-play, for a small model of the same family. Random weights accept nothing by themselves.
DRAFT_ACCEPTANCE = 0.52
PUBLISHED_SUBMISSION = ROOT / "models/l40s-chatml.json"

Obstacle = Callable[[Results], str | None]


@dataclass(frozen=True)
class Sizes:
    input_tokens: int = 1024
    output_tokens: int = 64
    long_output_tokens: int = 72
    saturating_clients: int = 32
    draft_clients: tuple[int, ...] = (3, 8)
    lora_clients: int = 8
    lora_count: int = 32
    live_chats: int = 200
    chat_clients: int = 16
    chat_input_tokens: int = 1024
    # At 24B, this KV cache holds about 50 conversations.
    chat_kv_cache: str = "8GB"
    chat_host_cache: str = "34GB"


# Small enough for the simulator, with torch on the CPU.
REHEARSAL_SIZES = Sizes(
    input_tokens=32,
    output_tokens=4,
    long_output_tokens=5,
    saturating_clients=2,
    draft_clients=(),
    lora_clients=2,
    lora_count=3,
    live_chats=4,
    chat_clients=1,
    chat_input_tokens=256,
    chat_kv_cache="192KB",
    chat_host_cache="1MB",
)
REHEARSAL_FLAGS = {
    "eval": ["--text", str(ROOT / "LICENSE-MIT"), "--windows=1"],
    "peer": ["--device=cpu", "--chunk-tokens=64", "--window=0.001"],
    "train": ["--seconds=2", "--context=128", "--characters=500000"],
    "trained": ["--prompts=1", "--input-tokens=48", "--output-tokens=8", "--windows=1", "--window-tokens=64"],
}


@dataclass(frozen=True)
class Settings:
    """The variables that docs/cuda.md lists."""

    binary: Path
    shape: Path
    reward_shape: Path
    draft_shape: Path
    batch_sizes: list[int]
    minutes: float
    stages: str
    is_quick: bool
    is_rehearsal: bool
    sizes: Sizes
    checkpoint: str | None
    text: str | None
    calibration: str | None
    peer_url: str | None

    @staticmethod
    def from_environment(binary: Path) -> "Settings":
        def variable(name: str) -> str | None:
            return os.environ.get(name) or None

        return Settings(
            binary=binary,
            shape=Path(variable("SHAPE") or ROOT / "models/mistral-small-24b"),
            reward_shape=Path(variable("REWARD_SHAPE") or ROOT / "models/gpt2"),
            draft_shape=Path(variable("DRAFT_SHAPE") or ROOT / "models/drafter-0.5b"),
            batch_sizes=[int(size) for size in (variable("BATCH_SIZES") or "1,8,16,32,64").split(",")],
            minutes=float(variable("MINUTES") or PART_SECONDS / 60),
            stages=variable("STAGES") or ".*",
            is_quick=bool(variable("QUICK")),
            is_rehearsal=bool(variable("REHEARSAL")),
            sizes=REHEARSAL_SIZES if variable("REHEARSAL") else Sizes(),
            checkpoint=variable("CHECKPOINT"),
            text=variable("TEXT"),
            calibration=variable("CALIBRATION"),
            peer_url=variable("PEER_URL"),
        )

    def wants(self, stage: str) -> bool:
        return re.fullmatch(self.stages, stage) is not None

    def identity(self) -> str:
        """All that two parts must share for their figures to stand in one report."""
        cards = subprocess.getoutput("nvidia-smi --list-gpus")
        facts = f"{self.shape.resolve()} {self.sizes} {cards} {os.environ.get('MKML_GPU_DISABLE')}"
        return hashlib.sha256(self.binary.read_bytes() + facts.encode()).hexdigest()


@dataclass(frozen=True)
class Stage:
    name: str
    # What it is expected to take on an H100 with 16 cores. These are estimates, which no card has checked.
    seconds: int
    command: list[str]
    # Why the stage cannot run, if it cannot.
    obstacle: Obstacle = lambda _: None


def needs_modules(*names: str) -> Obstacle:
    return lambda _: None if all(map(importlib.util.find_spec, names)) else f"it needs {', '.join(names)}"


def needs_folder(folder: Path, maker: str) -> Obstacle:
    return lambda results: None if results.has_finished(maker) and folder.exists() else f"it needs the stage {maker}"


def needs_optimization(name: str) -> Obstacle:
    def obstacle(results: Results) -> str | None:
        offered = results.logged(r"optimizations to try are \[(.*)\]")
        is_absent = offered and not any(name in names.split(", ") for names in offered)
        return f"the card runs without {name}" if is_absent or results.logged(f"doing without {name},") else None

    return obstacle


class Stages:
    """Builds the stages. Those in one list run at the same time, so no list has two that are timed."""

    def __init__(self, settings: Settings, results: Results, scratch: Path) -> None:
        self.settings = settings
        self.sizes = settings.sizes
        self.results = results
        self.scratch = scratch
        self.calibration = [f"--calibration={settings.calibration}"] if settings.calibration else []
        self.random = [str(settings.shape), "--random-weights"]
        self.usual = [f"--input-tokens={self.sizes.input_tokens}", f"--output-tokens={self.sizes.output_tokens}"]
        # Ratios are taken at these two sizes, so every sweep has them.
        self.ends = [1, self.sizes.saturating_clients]
        self.sweep = sorted({*settings.batch_sizes, *self.ends})

    def first_part(self) -> list[list[Stage]]:
        """The self-test, a trained model, q4's latencies, the peer's GEMMs and the worth of each optimization."""
        selftest = self.mkml("selftest", 70, "selftest", "--json", *["--quick"] * self.settings.is_quick)
        *training, trained = self.trained()
        return [
            [selftest, *training],
            [trained],
            [self.bench("q4", 70, self.sweep, *self.random, *self.usual)],
            [self.peer("peer-gemms", 35, "--products-only")],
            *([self.without(name)] for name in OPTIMIZATIONS),
        ]

    def second_part(self) -> list[list[Stage]]:
        """The peer's whole requests, drafts, and the workloads that MKML published."""
        long = [f"--input-tokens={2 * self.sizes.input_tokens}", f"--output-tokens={self.sizes.long_output_tokens}"]
        s0 = [*self.random, *self.usual, "--profile=s0"]
        drafts = [*self.random, *self.usual, f"--draft-model={self.settings.draft_shape}"]
        drafts += [f"--draft-acceptance={DRAFT_ACCEPTANCE}"]
        url = self.bench("peer-url", 25, self.ends, f"--url={self.settings.peer_url}", *self.usual)
        stages = [
            self.bench("q4-again", 25, self.ends, *self.random, *self.usual),
            self.peer("peer", 130),
            replace(url, obstacle=lambda _: None if self.settings.peer_url else "it needs PEER_URL"),
            self.published(),
            self.bench("q4-drafts", 45, sorted({*self.ends, *self.sizes.draft_clients}), *drafts),
            self.bench("s0", 65, self.sweep, *s0),
            self.bench("s0-one-pass", 35, self.ends, *s0, "--no-second-passes"),
            self.bench("q4-long", 75, self.sweep, *self.random, *long),
        ]
        return [[stage] for stage in stages]

    def third_part(self) -> list[list[Stage]]:
        """Fine-tunes, the prompt cache, each kernel, quantizing and the sanitizer."""
        sizes = self.sizes
        lora = ["--lora-modules=fine-tune=random:16", "--max-lora-rank=16"]
        lora += [f"--fine-tunes={sizes.lora_count}", f"--max-loras={sizes.lora_count}"]
        chat = [*self.random, f"--conversations={self.chats(opening_tokens=0)}", "--stable-truncation"]
        chat += [
            f"--live={sizes.live_chats}",
            f"--requests={sizes.live_chats}",
            f"--kv-cache-size={sizes.chat_kv_cache}",
        ]
        chat += [f"--input-tokens={sizes.chat_input_tokens}", f"--output-tokens={sizes.output_tokens}"]
        reward = f"--reward-model={self.settings.reward_shape}"
        stages = [
            self.bench("lora-base", 15, [sizes.lora_clients], *self.random, *self.usual),
            self.bench("lora", 35, [sizes.lora_clients], *self.random, *self.usual, *lora),
            self.bench("chat", 55, [sizes.chat_clients], *chat, f"--host-cache-size={sizes.chat_host_cache}"),
            self.bench("chat-uncached", 50, [sizes.chat_clients], *chat, "--no-prefix-cache"),
            self.bench("q4-reward", 55, self.sweep, *self.random, *self.usual, reward),
            self.mkml("kernels", 70, "selftest", "--quick", "--bench", "--json", f"--shape={self.settings.shape}"),
            *self.quantizing(),
            self.sanitizer(),
        ]
        return [[stage] for stage in stages]

    def mkml(self, name: str, seconds: int, *arguments: str) -> Stage:
        return Stage(name, seconds, [str(self.settings.binary), *arguments])

    def python(self, name: str, seconds: int, script: str, *arguments: str) -> Stage:
        return Stage(name, seconds, [sys.executable, str(ROOT / script), *arguments])

    def bench(self, name: str, seconds: int, clients: list[int], *flags: str) -> Stage:
        sizes = f"--batch-sizes={','.join(map(str, clients))}"
        return self.mkml(
            name, seconds, "bench", "--best-of=8", "--json", f"--plot={self.file(name, 'svg')}", sizes, *flags
        )

    def file(self, stage: str, kind: str) -> str:
        return str(self.results.path(stage, kind))

    def rehearsal(self, name: str) -> list[str]:
        return REHEARSAL_FLAGS[name] if self.settings.is_rehearsal else []

    def without(self, name: str) -> Stage:
        disabled = ",".join(filter(None, [name, os.environ.get("MKML_GPU_DISABLE")]))
        stage = self.bench(f"without-{name}", 32, self.ends, *self.random, *self.usual, f"--gpu-disable={disabled}")
        return replace(stage, obstacle=needs_optimization(name))

    def trained(self) -> list[Stage]:
        """The stage that trains a model, unless there is a checkpoint, and the stage that quantizes and serves it."""
        has_torch = needs_modules("torch", "transformers", "accelerate")
        own = self.settings.checkpoint
        checkpoint = own or str(self.scratch / "trained")
        text = self.settings.text or (ROOT / "benches/chat-sample.txt" if own else f"{checkpoint}/held-out.txt")
        flags = [
            f"--text={text}",
            f"--json={self.file('trained', 'json')}",
            *self.calibration,
            *self.rehearsal("trained"),
        ]
        serve = self.python(
            "trained", 300 if own else 90, "benches/gpu_trained.py", str(self.settings.binary), checkpoint, *flags
        )
        if own:
            return [replace(serve, obstacle=has_torch)]
        train = self.python(
            "train", 70, "benches/gpu_train.py", str(self.settings.shape), checkpoint, *self.rehearsal("train")
        )
        return [replace(train, obstacle=has_torch), replace(serve, obstacle=needs_folder(Path(checkpoint), "train"))]

    def peer(self, name: str, seconds: int, *flags: str) -> Stage:
        own = [
            f"--clients={self.sizes.saturating_clients}",
            f"--json={self.file(name, 'json')}",
            *self.rehearsal("peer"),
        ]
        stage = self.python(name, seconds, "benches/gpu_peer.py", str(self.settings.shape), *self.usual, *own, *flags)
        return replace(stage, obstacle=needs_modules("torch"))

    def published(self) -> Stage:
        """MKML's own sampling, penalties and stop words, with a reward model, full prompts and no prompt cache."""
        chats = self.chats(opening_tokens=self.sizes.chat_input_tokens)
        flags = [f"--submission={PUBLISHED_SUBMISSION}", f"--reward-model={self.settings.reward_shape}"]
        flags += [f"--conversations={chats}", "--live=1", "--no-prefix-cache"]
        flags += [f"--input-tokens={self.sizes.chat_input_tokens}", f"--output-tokens={self.sizes.output_tokens}"]
        return self.bench("q4-published", 65, self.sweep, *self.random, *flags)

    def chats(self, opening_tokens: int) -> Path:
        path = self.scratch / f"chats-{opening_tokens}.jsonl"
        script = [sys.executable, str(ROOT / "benches/make_conversations.py"), "--letters"]
        with path.open("w") as file:
            subprocess.run([*script, f"--opening={opening_tokens}"], stdout=file, check=True)
        return path

    def quantizing(self) -> list[Stage]:
        """The whole checkpoint would be 47 GB, so four layers are timed. The log gives each matrix's time."""
        checkpoint = self.scratch / "checkpoint"
        stages = [
            self.python(
                "checkpoint", 25, "scripts/make-checkpoint", str(self.settings.shape), str(checkpoint), "--layers=4"
            )
        ]
        for profile in ("q4", "s0"):
            flags = [f"--profile={profile}", f"--out={self.scratch / profile}", *self.calibration]
            stage = self.mkml(f"quantize-{profile}", 20, "quantize", str(checkpoint), *flags)
            stages.append(replace(stage, obstacle=needs_folder(checkpoint, "checkpoint")))
        flags = [f"--reference={checkpoint}", "--reference-precision=s0", *self.rehearsal("eval")]
        stage = self.mkml("eval", 35, "eval", str(self.scratch / "q4"), *flags)
        return [*stages, replace(stage, obstacle=needs_folder(self.scratch / "q4", "quantize-q4"))]

    def sanitizer(self) -> Stage:
        program = shutil.which("compute-sanitizer", path=f"{os.environ.get('PATH')}:/usr/local/cuda/bin")
        command = [str(program), "--error-exitcode", "1", str(self.settings.binary), "selftest", "--quick"]
        return Stage("sanitizer", 85, command, lambda _: None if program else "it needs compute-sanitizer")


def parts(settings: Settings, results: Results, scratch: Path) -> list[list[list[Stage]]]:
    stages = Stages(settings, results, scratch)
    return [stages.first_part(), stages.second_part(), stages.third_part()]
