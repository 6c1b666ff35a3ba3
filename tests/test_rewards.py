"""What a reward model is given on each route, against transformers on tiny generated models."""

import json
import shutil

import pytest
import tokenizers
import transformers
from conftest import serving

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# As Mistral's and Gemma's do.
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + CHATML
)
PAD, END = 256, 258
# For s0's rounding. Another input moves a reward by far more.
TOLERANCE = 0.25
# The tiny tokenizer has "a" to "z" from token 64.
LETTERS = {"logit_bias": dict.fromkeys(map(str, range(64, 90)), 100), "n": 4, "max_tokens": 8, "seed": 1}


class Judge:
    def __init__(self, torch, folder, template=None, closes=False, labels=1, pad=PAD):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.add_special_tokens(["<pad>", "<|im_start|>", "<|im_end|>"])
        if closes:
            closing = [("<|im_end|>", END)]
            inner.post_processor = tokenizers.processors.TemplateProcessing("$A <|im_end|>", special_tokens=closing)
        self.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = transformers.Qwen3Config(
            vocab_size=320, num_hidden_layers=2, head_dim=64, initializer_range=0.08, pad_token_id=pad, **sizes
        )
        config.num_labels = labels
        self.model, self.torch = transformers.Qwen3ForSequenceClassification(config).eval(), torch
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.flag = f"--reward-model={folder}"

    def of_ids(self, ids):
        logits = self.model(input_ids=self.torch.tensor([ids])).logits[0].tolist()
        return logits[1] - logits[0] if len(logits) == 2 else logits[0]

    def of_chat(self, turns, reply):
        messages = [{"role": role, "content": text} for role, text in [*turns, ("assistant", reply)]]
        return self.of_ids(self.tokenizer.apply_chat_template(messages, return_dict=False))


@pytest.fixture
def policy(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "policy")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    return folder


def chat(server, history, **more):
    turns = [{"sender": sender, "message": text} for sender, text in history]
    params = {"best_of": 4, "max_output_tokens": 6, "stopping_words": []} | more.pop("params", {})
    answer = server.post(
        "/chat", bot_name="Ann", user_name="Bo", chat_history=turns, seed=1, generation_params=params, **more
    )
    return answer["reward_input"], {candidate["text"]: candidate["score"] for candidate in answer["candidates"]}


def assert_scores(scores, expected):
    assert len(scores) == 4 and scores == pytest.approx({reply: expected(reply) for reply in scores}, abs=TOLERANCE)


def test_a_chat_template_gets_the_whole_conversation_on_every_route(torch, policy, tmp_path):
    judge = Judge(torch, tmp_path / "judge", CHATML, closes=True, labels=2)
    with serving(policy, judge.flag, "--openai-uses-submission", "--kv-cache-size=32MB") as server:
        # It takes the reward model several steps.
        history = [("Bo", "Tea? " * 200), ("Ann", "Yes."), ("Mira", "And me " * 150)]
        _, scores = chat(server, history, memory="A robot.", prompt="A bar.")
        turns = [("system", "A robot.\n\nA bar."), ("user", history[0][1]), ("assistant", "Yes.")]
        assert_scores(scores, lambda reply: judge.of_chat([*turns, ("user", f"Mira: {history[2][1]}")], reply))

        def ranked(turns, **more):
            messages = [{"role": role, "content": text} for role, text in turns]
            choices = server.post("/v1/chat/completions", messages=messages, best_of=4, **LETTERS, **more)["choices"]
            return {choice["message"]["content"]: choice["score"] for choice in choices}

        turns = [("system", "Be brief."), ("user", "Tea?")]
        assert_scores(ranked(turns), lambda reply: judge.of_chat(turns, reply))
        continued = ranked([*turns, ("assistant", "Wel")], continue_final_message=True)
        assert_scores(continued, lambda reply: judge.of_chat(turns, f"Wel{reply}"))

        replies = [choice["text"] for choice in server.post("/v1/completions", prompt="Tea?", **LETTERS)["choices"]]
        (best,) = server.post("/v1/completions", prompt="Tea?", best_of=4, **LETTERS | {"n": 1})["choices"]
        assert best["text"] == max(replies, key=lambda reply: judge.of_chat([("user", "Tea?")], reply))


def test_a_conversation_is_fitted_to_a_strict_template_and_to_a_given_budget(torch, policy, tmp_path):
    judge = Judge(torch, tmp_path / "judge", ALTERNATING)
    with serving(policy, judge.flag, "--kv-cache-size=32MB") as server:
        history = [("Ann", "Welcome."), ("Bo", "Hi."), ("Bo", "Tea?")]
        turns = [("user", "A robot."), ("assistant", "Welcome."), ("user", "Hi.\n\nTea?")]
        assert_scores(chat(server, history, memory="A robot.")[1], lambda reply: judge.of_chat(turns, reply))

        history = [("Bo", "Old."), ("Ann", "Yes."), ("Bo", "a" * 50 + "b" * 40)]
        seen, scores = chat(server, history, params={"reward_max_token_input": 40})
        assert seen == f"<|im_start|>user\n{'b' * 40}<|im_end|>\n<|im_start|>assistant\n"
        assert_scores(scores, lambda reply: judge.of_chat([("user", "b" * 40)], reply))


@pytest.mark.parametrize("pad", [PAD, END])
def test_a_text_ends_in_the_token_that_the_tokenizer_appends_unless_that_pads(torch, policy, tmp_path, pad):
    judge = Judge(torch, tmp_path / "judge", CHATML, closes=True, pad=pad)
    (file := tmp_path / "submission.json").write_text(json.dumps({"model_repo": str(policy), "reward_formatter": {}}))
    with serving(f"--submission={file}", judge.flag, "--kv-cache-size=32MB") as server:
        seen, scores = chat(server, [("Bo", "Tea?")])
    assert seen.endswith("Bo: Tea?\nAnn:")
    assert_scores(scores, lambda reply: judge.of_ids(judge.tokenizer.encode(f"{seen} {reply}")))
