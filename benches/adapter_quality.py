#!/usr/bin/env python3
"""Trains a LoRA adapter, and measures how far each way of serving it in q4 diverges from the merged model.

Needs `cargo build --release`, torch, transformers and peft.
"""

import argparse
import json
import os
import subprocess
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import peft
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
TRAINING_TEXT = ROOT / "benches/chat-sample.txt"
RANK, STEPS, TOKENS_A_STEP = 16, 30, 192


def train(repo: str, adapter: Path, merged: Path) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    base = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    ids = tokenizer(TRAINING_TEXT.read_text(), return_tensors="pt").input_ids
    for batch in ids.split(TOKENS_A_STEP, dim=1)[:STEPS]:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(adapter)
    tokenizer.save_pretrained(merged)
    # Merges are published in bf16.
    model.merge_and_unload().to(torch.bfloat16).save_pretrained(merged)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="held-out text, such as WikiText-2's test split")
    parser.add_argument("--repo", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--binary", default=ROOT / "target/release/mkml")
    args = parser.parse_args()

    def mkml(*words: object) -> Any:
        command = [str(word) for word in [args.binary, *words, "--json"]]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    folder = ROOT / "target/adapter-quality" / args.repo.replace("/", "--")
    adapter, merged, base, whole, extracted = (folder / name for name in ["peft", "merged", "base", "whole", "made"])
    if not (merged / "config.json").exists():
        train(args.repo, adapter, merged)
    mkml("quantize", args.repo, "--out", base)
    mkml("quantize", merged, "--out", whole)
    mkml("quantize", merged, "--onto", base, "--out", extracted)

    ways: dict[str, list[object]] = {
        "The merged model, quantized whole": [whole],
        "The base with the PEFT adapter": [base, "--lora", adapter],
        "The base with an adapter made from the merged model": [base, "--lora", extracted],
        "The base alone": [base],
    }
    print("| In q4 | KL divergence |\n|---|---|")
    for name, model in ways.items():
        report = mkml("eval", *model, "--reference", merged, "--text", args.text, "--windows", args.windows)
        print(f"| {name} | {report['kld']:.4f} |", flush=True)


if __name__ == "__main__":
    main()
