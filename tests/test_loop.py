"""Runs the commands of docs/loop.md, and trains on what they export."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
import transformers
from conftest import BINARY, ROOT, two_conversations, write_adapter

REWARD_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def after_the_loop(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loop")
    params = {"best_of": 2, "max_output_tokens": 6, "stopping_words": []}
    base = {"model_repo": str(checkpoint), "reward_repo": REWARD_MODEL, "generation_params": params}
    (folder / "base.json").write_text(json.dumps(base))
    (folder / "pirate.json").write_text(json.dumps({"model_repo": str(write_adapter(folder / "pirate", checkpoint))}))
    two_conversations(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "".join(re.findall("```sh\n(.*?)```", (ROOT / "docs/loop.md").read_text(), re.S))
    # Random weights would not pass the gate.
    script = script.replace("8080", str(port)).replace("--onto base", "--onto base --no-eval --no-profile")
    env = os.environ | {"MKML_STORE": str(folder / "store"), "PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}"}
    command = ["bash", "-ec", f"trap 'kill $(jobs -p)' EXIT\n{script}"]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder, result.stdout


def test_the_manuals_commands_go_once_round_the_loop(after_the_loop):
    folder, output = after_the_loop
    for expected in ["against base temperature=0.8", "points at base (90%), pirate (10%)", "agreed with the voters"]:
        assert expected in output
    ranked = [json.loads(line) for line in (folder / "ranked.jsonl").read_text().splitlines()]
    assert [len(line["candidates"]) for line in ranked] == [2, 2] and (folder / "curve.svg").exists()


@pytest.mark.usefixtures("torch")
def test_trls_trainers_take_the_exported_pairs_unchanged(after_the_loop, checkpoint, tmp_path, torch):
    import datasets
    import trl

    pairs = datasets.Dataset.from_json(str(after_the_loop[0] / "pairs.jsonl"), cache_dir=str(tmp_path))
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, eos_token="</s>", pad_token="</s>")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=len(tokenizer), num_attention_heads=1, **sizes)
    transformers.MistralForCausalLM(config).save_pretrained(model := str(tmp_path / "model"))
    settings = {"output_dir": tmp_path, "max_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none"}
    for trainer, arguments in [(trl.DPOTrainer, trl.DPOConfig), (trl.RewardTrainer, trl.RewardConfig)]:
        with torch.enable_grad():
            run = trainer(model, args=arguments(**settings), train_dataset=pairs, processing_class=tokenizer)
            assert len(run.train_dataset) == len(pairs) == 1 and 0 < run.train().training_loss < 10
