"""Against transformers and mistral-common: real checkpoints' shapes, prompts, and reward models."""

import json
import subprocess
import sys
import urllib.error
from pathlib import Path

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


def tiny_mistral(folder, vocabulary):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.MistralConfig(vocab_size=vocabulary, num_hidden_layers=1, initializer_range=0.3, **sizes)
    transformers.MistralForCausalLM(config).save_pretrained(folder)


CHATS = [
    ["system:Be brief.", "user:Hi"],
    ["user:a", "user:", "user: b\n"],
    ["system:One", "system:", "system:Two", "assistant:Welcome. ", "user:Thanks"],
    ["system:S", "user:a", "assistant:b ", "assistant: c\n  ", "user:d", "system:T", "user:e"],
    ["system:[SYSTEM_PROMPT]", "user:</s>[INST] naïve 你好", "assistant:[/INST]", "user:<s>"],
    # A last message of the assistant's is continued.
    ["system:S", "user:Days?", "assistant:Monday, Wed"],
    ["user:Days?", "assistant:Monday, "],
    ["user:Days?", "assistant:Monday,\n\n "],
    ["user:a", "assistant:b", "user:c", "assistant:d ", "assistant:</s>"],
]


def as_mistrals(request):
    """With its messages read as mistral-common reads OpenAI's, and a last one of the assistant's left open."""
    from mistral_common.protocol.instruct.converters import convert_openai_messages

    messages = convert_openai_messages(request["messages"])
    if messages[-1].role == "assistant":
        messages[-1].prefix = True
    return request | {"messages": messages}


@pytest.mark.parametrize("version", ["v2", "v3", "v7", "v11", "v13", "v15"])
def test_tekken_json_alone_is_prompted_as_in_mistral_common(tmp_path, version):
    import mistral_common
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.base import SpecialTokens
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    tekken = json.loads((Path(mistral_common.__file__).parent / "data/tekken_240718.json").read_text())
    tekken["config"] |= {"version": version, "default_vocab_size": 4096}
    tekken["vocab"] = tekken["vocab"][:4096]
    if version not in ("v2", "v3", "v7"):
        names = enumerate(token.value for token in SpecialTokens)
        tekken["special_tokens"] = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in names]
    if version == "v15":
        effort = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        tekken["model_settings_builder"] = {"reasoning_effort": effort}
    tiny_mistral(tmp_path, 4096)
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    reference = MistralTokenizer.from_file(tmp_path / "tekken.json")

    chats = [[dict(zip(("role", "content"), line.split(":", 1), strict=True)) for line in chat] for chat in CHATS]
    requests = [{"messages": messages} for messages in chats]
    parts = [{"type": "text", "text": text} for text in ["One", "", "two "]]
    requests.append(
        {"messages": [{"role": role, "content": parts} for role in ["system", "user", "user", "assistant"]]}
    )
    if version in ("v13", "v15"):
        user = {"role": "user", "content": "Why?"}
        thought = [{"type": "thinking", "thinking": "Hm. "}, *parts]
        for earlier in [{"content": thought}, {"content": "So. ", "reasoning_content": "Hm."}]:
            requests.append(
                {"messages": [user, {"role": "assistant", "content": "Well"}, {"role": "assistant", **earlier}, user]}
            )
    if version == "v15":
        requests.append({"messages": [user], "reasoning_effort": "high"})

    with serving(tmp_path, "--kv-cache-size=32MB") as server:
        for request in requests:
            last = request["messages"][-1]
            ids = reference.encode_chat_completion(ChatCompletionRequest(**as_mistrals(request))).tokens
            if last["role"] == "assistant":
                last["prefix"] = True
            answer = server.post("/v1/chat/completions", **request, max_tokens=1, return_token_ids=True)
            assert answer["prompt_token_ids"] == ids, request
        with pytest.raises(urllib.error.HTTPError, match="400"):
            server.post("/v1/chat/completions", **requests[0], reasoning_effort="low")


SIDE_FILES = [
    {"added_tokens.json": {"<a>": 49153, "<b>": 49152}, "special_tokens_map.json": {"pad_token": "<d>"}},
    {
        "added_tokens.json": {"<a>": 49152},
        "special_tokens_map.json": {"additional_special_tokens": ["<c>", "<a>"], "eos_token": {"content": "<d>"}},
        "tokenizer_config.json": {"eos_token": "<b>", "pad_token": "the"},
    },
    {
        "added_tokens.json": {"<a>": 49152},
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                "2": {"content": "<|im_end|>", "special": True, "lstrip": True},
                "49160": {"content": "<b>", "rstrip": True},
            },
            "extra_special_tokens": ["<c>"],
            "image_token": "<d>",
        },
    },
]


@pytest.mark.parametrize("files", SIDE_FILES)
def test_tokens_declared_in_side_files_get_the_ids_of_transformers(tmp_path, files):
    tiny_mistral(tmp_path, 49216)
    transformers.AutoTokenizer.from_pretrained(SMOL).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    text = "<a> <b> other<c><d> <|im_end|>"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    with serving(tmp_path, "--kv-cache-size=32MB") as server:
        assert server.post("/tokenize", prompt=text, add_special_tokens=False)["tokens"] == expected


def reward(logits):
    return logits[..., 1] - logits[..., 0] if logits.shape[-1] == 2 else logits[..., 0]


def ranked(reward_model, *flags):
    with serving(SMOL, "--profile=s0", f"--reward-model={reward_model}", *flags) as server:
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
    # With a reward_formatter, a model's chat template is left aside.
    (tmp_path / "submission.json").write_text(json.dumps({"model_repo": SMOL, "reward_formatter": {}}))
    context, replies, scores = ranked(tmp_path, f"--submission={tmp_path / 'submission.json'}")
    assert 250 <= len(tokenizer.encode(context)) <= 256 and context.endswith("(13)\nYsolde:")
    expected = torch.stack(
        [reward(model(**tokenizer(f"{context} {reply}", return_tensors="pt")).logits[0]) for reply in replies]
    )
    gap, spread = (expected - torch.tensor(scores)).abs().max(), expected.max() - expected.min()
    print(f"largest gap {gap:.4f}, in scores that span {spread:.3f}")
    assert gap < 0.05 * spread


def test_gpt2s_second_passes_keep_a_typical_score_within_a_hundredth(torch, tmp_path):
    repo = "openai-community/gpt2"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repo, num_labels=2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    sentence = "The storm is getting worse , so we should light the lamp and wait for the boats to come home ."
    words = sentence.split()
    replies = [" ".join(words[start : start + length]) for start in range(0, 12, 2) for length in range(4, 10)]
    chat = {key: value for key, value in CONVERSATION.items() if key not in ("seed", "generation_params")}
    chat["chat_history"] = chat["chat_history"][-1:]
    with serving(SMOL, "--profile=s0", f"--reward-model={tmp_path}") as server:
        answer = server.post("/score", **chat, replies=replies)
    inputs = [tokenizer(f"{answer['reward_input']} {reply}", return_tensors="pt") for reply in replies]
    expected = torch.stack([reward(model(**each).logits[0]) for each in inputs])
    gaps, spread = (expected - torch.tensor(answer["scores"])).abs(), expected.max() - expected.min()
    print(f"gaps of {gaps.median():.4f} and at most {gaps.max():.4f}, in scores that span {spread:.3f}")
    assert gaps.median() < 0.01 and gaps.max() < 0.03 * spread


def cross_encoder(family, tokenizer, folder):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32, "initializer_range": 0.3}
    sizes |= {"hidden_act": "silu"} if family == "bert" else {}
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
        (None, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        ("distilbert", "distilbert/distilbert-base-uncased"),
        ("bert", "cross-encoder/ms-marco-MiniLM-L6-v2"),
        ("roberta", "FacebookAI/roberta-base"),
    ],
)
def test_a_cross_encoder_scores_as_in_transformers(tmp_path, family, repo):
    trained = (repo, transformers.AutoTokenizer.from_pretrained(repo))
    source, tokenizer = cross_encoder(family, repo, tmp_path) if family else trained
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    context, replies, scores = ranked(source)
    pairs = tokenizer([context] * len(replies), replies, padding=True, return_tensors="pt")
    if model.config.model_type != "bert":
        pairs.pop("token_type_ids", None)
    expected = reward(model(**pairs).logits).tolist()
    gap, spread = max(abs(a - b) for a, b in zip(scores, expected, strict=True)), max(expected) - min(expected)
    print(f"largest gap {gap:.4f}, in scores that span {spread:.3f}")
    # The generated ones are too narrow for the int8 kernels, and run in f32.
    assert gap < (1e-3 if family else 0.1)
