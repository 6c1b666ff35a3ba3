"""Against transformers with torch: real checkpoints' shapes, and reward models."""

import subprocess
import sys

import pytest
import transformers
from conftest import BINARY, ROOT, SMOL, serving

CONVERSATION = {
    "bot_name": "Ysolde",
    "user_name": "You",
    "memory": "Ysolde keeps the last lighthouse on the Grey Coast.",
    "chat_history": [
        {"sender": sender, "message": f"{text} ({turn})"}
        for turn in range(14)
        for sender, text in [("Ysolde", "The storm is getting worse."), ("You", "Then what should we do tonight?")]
    ],
    "generation_params": {"max_output_tokens": 24, "temperature": 2.5},
    "seed": 3,
}


pytestmark = pytest.mark.usefixtures("torch")


def test_checkpoints_shaped_like_real_ones():
    assert subprocess.run([sys.executable, ROOT / "scripts/check-checkpoints", BINARY]).returncode == 0


def ranked(reward_model):
    with serving(SMOL, "--profile=s0", f"--reward-model={reward_model}") as server:
        answer = server.post("/chat", **CONVERSATION)
    scores = [candidate["score"] for candidate in answer["candidates"]]
    assert len(set(scores)) > 4 and answer["model_output"] == answer["candidates"][0]["text"]
    return answer["reward_input"], [candidate["text"] for candidate in answer["candidates"]], scores


@pytest.mark.parametrize(("repo", "labels"), [("openai-community/gpt2", 1), ("openai-community/gpt2", 2), (SMOL, 1)])
def test_a_decoder_with_a_generated_head_scores_as_in_transformers(torch, tmp_path, repo, labels):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model, tokenizer = (
        load(repo, num_labels=labels, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(repo),
    )
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    if labels == 2:
        tokenizer.backend_tokenizer.model.save(str(tmp_path))
        (tmp_path / "tokenizer.json").unlink()
    context, replies, scores = ranked(tmp_path)
    assert 250 <= len(tokenizer.encode(context)) <= 256 and context.endswith("(13)\nYsolde:")
    expected = torch.stack(
        [model(**tokenizer(f"{context} {reply}", return_tensors="pt")).logits[0, -1] for reply in replies]
    )
    gap, spread = (expected - torch.tensor(scores)).abs().max(), expected.max() - expected.min()
    print(f"largest gap {gap:.4f}, in scores that span {spread:.3f}")
    assert gap < 0.05 * spread


def cross_encoder(family, tokenizer, folder):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32, "initializer_range": 0.3}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **sizes)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tokenizer.backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    return folder, tokenizer


@pytest.mark.parametrize(
    ("family", "repo"),
    [
        (None, "cross-encoder/ms-marco-MiniLM-L6-v2"),
        ("distilbert", "distilbert/distilbert-base-uncased"),
        ("roberta", "FacebookAI/roberta-base"),
    ],
)
def test_a_cross_encoder_scores_as_in_transformers(tmp_path, family, repo):
    trained = (repo, transformers.AutoTokenizer.from_pretrained(repo))
    source, tokenizer = cross_encoder(family, repo, tmp_path) if family else trained
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    context, replies, scores = ranked(source)
    pairs = tokenizer([context] * len(replies), replies, padding=True, return_tensors="pt")
    if family:
        pairs.pop("token_type_ids", None)
    assert scores == pytest.approx(model(**pairs).logits[:, -1].tolist(), abs=1e-3)
