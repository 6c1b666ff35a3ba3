"""The official OpenAI package, LiteLLM, lm-eval and Prometheus's parser, on a trained model."""

import importlib
import json
import subprocess
import sys
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from conftest import SMOL, serving
from prometheus_client.openmetrics.parser import text_string_to_metric_families

QUESTION = [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]


@pytest.fixture
def client(smol):
    return openai.OpenAI(base_url=f"{smol.url}/v1", api_key="unused", max_retries=0)


def test_a_chat_completion_has_its_text_logprobs_and_usage(client):
    answer = client.chat.completions.create(model=SMOL, messages=QUESTION, temperature=0, logprobs=True, top_logprobs=3)
    [choice], usage = answer.choices, answer.usage
    assert "Paris" in choice.message.content and (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    positions = choice.logprobs.content
    assert all(len(at.top_logprobs) == 3 and at.top_logprobs[0].token == at.token for at in positions)
    assert b"".join(bytes(at.bytes) for at in positions[:-1]).decode() == choice.message.content
    assert (usage.completion_tokens, usage.total_tokens) == (len(positions), usage.prompt_tokens + len(positions))
    assert client.models.retrieve(SMOL).id == SMOL == next(iter(client.models.list())).id


class Port(pydantic.BaseModel):
    name: Annotated[str, pydantic.StringConstraints(max_length=12)]
    berths: Annotated[int, pydantic.Field(ge=1, le=99)]
    coast: Literal["north", "south"] | None


class Voyage(pydantic.BaseModel):
    safe: bool
    ports: Annotated[list[Port], pydantic.Field(min_length=1, max_length=2)]


def test_parse_gives_typed_objects_with_their_keys_in_the_schemas_order(client):
    messages = [{"role": "user", "content": "Plan a voyage, as JSON."}]
    answer = client.chat.completions.parse(model=SMOL, messages=messages, response_format=Voyage, n=4, seed=1)
    for choice in answer.choices:
        assert isinstance(choice.message.parsed, Voyage) and choice.finish_reason == "stop"
        jsonschema.validate(written := json.loads(choice.message.content), Voyage.model_json_schema())
        assert list(written) == ["safe", "ports"] and list(written["ports"][0]) == ["name", "berths", "coast"]


def test_even_random_weights_write_what_a_validator_accepts(checkpoint):
    text = {"type": "string", "maxLength": 3}
    properties = {
        'né "x"': text,
        "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
        "share": {"type": "integer", "minimum": -30, "maximum": 30, "multipleOf": 5},
        "either": {"anyOf": [{"const": None}, {"$ref": "#/$defs/pair"}]},
        "day": {"type": "string", "format": "date"},
    }
    pair = {"type": "array", "prefixItems": [{"type": "boolean"}, text], "items": False, "minItems": 2}
    schema = {"type": "object", "properties": properties, "required": list(properties)[:4], "$defs": {"pair": pair}}
    schema["additionalProperties"] = False
    with serving(checkpoint) as server:
        request = {"prompt": "a", "n": 32, "max_tokens": 200, "seed": 1, "temperature": 2}
        choices = server.post("/v1/completions", **request, guided_json=schema)["choices"]
    assert len({choice["text"] for choice in choices}) == 32
    for choice in choices:
        jsonschema.validate(json.loads(choice["text"]), schema)


def test_dry_stops_a_trained_model_from_repeating_itself(smol):
    request = {"prompt": "The sea is wide and the night is long. " * 6, "temperature": 0, "max_tokens": 30}
    plain, dry = (smol.post("/v1/completions", **request, dry_multiplier=it)["choices"][0]["text"] for it in (0, 0.8))
    assert "wide and the night is long" in plain and "wide and the night is long" not in dry


def test_a_streamed_chat_equals_the_unstreamed_one_for_each_choice(client):
    request = {"model": SMOL, "messages": QUESTION, "n": 3, "seed": 4, "max_completion_tokens": 30, "stop": " the c"}
    whole = client.chat.completions.create(**request, logprobs=True)
    with client.chat.completions.stream(**request, logprobs=True, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert ours.logprobs.content == theirs.logprobs.content
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens == 32


def test_a_gateways_chat_gets_the_submissions_best_of_only_if_the_server_is_told(tmp_path):
    params = {"best_of": 4, "max_output_tokens": 12, "temperature": 0.7, "top_k": 5, "max_input_tokens": 80}
    file = tmp_path / "submission.json"
    keys = {"model_repo": SMOL, "profile": "s0", "reward_repo": "cross-encoder/ms-marco-MiniLM-L6-v2"}
    file.write_text(json.dumps(keys | {"generation_params": params}))
    request = {"model": SMOL, "messages": QUESTION, "seed": 3}
    with serving("--submission", file) as server:
        assert "--openai-uses-submission applies them" in server.log
        spelled_out = {"best_of": 4, "max_tokens": 12, "temperature": 0.7, "top_k": 5, "stop": "\n"}
        expected = server.post("/v1/chat/completions", **request, **spelled_out)
        assert "scores" not in expected

    with serving("--submission", file, "--openai-uses-submission") as server:
        create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions.create
        answer = create(**request)
        [choice] = answer.choices
        assert choice.message.content == expected["choices"][0]["message"]["content"]
        assert answer.usage.completion_tokens == expected["usage"]["completion_tokens"]
        assert len(answer.scores) == 4 and choice.score == answer.scores[0] == max(answer.scores)

        chunks = list(create(**request, stream=True, stream_options={"include_usage": True}))
        assert "".join(part.delta.content for chunk in chunks for part in chunk.choices) == choice.message.content
        assert chunks[-1].scores == answer.scores and chunks[-1].usage.total_tokens == answer.usage.total_tokens

        # A request's own value wins, and old turns go to fit max_input_tokens.
        earlier = [{"role": role, "content": "Ships. " * 40} for role in ["user", "assistant"] * 3]
        long = create(**request | {"messages": earlier + QUESTION}, max_completion_tokens=1)
        assert (long.usage.prompt_tokens, long.usage.completion_tokens) == (answer.usage.prompt_tokens, 4)
        assert "--openai-uses-submission" not in server.log


def test_a_streamed_completion_equals_the_unstreamed_one_for_each_prompt(client):
    request = {"model": SMOL, "prompt": ["你好，", "Emoji: 😀😀"], "n": 2, "seed": 1, "echo": True, "logprobs": 1}
    texts, offsets = [""] * 4, [[] for _ in range(4)]
    for chunk in client.completions.create(**request, stream=True):
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        offsets[choice.index] += choice.logprobs.text_offset
    whole = client.completions.create(**request).choices
    assert texts == [choice.text for choice in whole] and "\ufffd" not in "".join(texts)
    assert offsets == [choice.logprobs.text_offset for choice in whole]


@pytest.mark.parametrize(
    "extra",
    [
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "structural_tag"}},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
        {"top_logprobs": 21, "logprobs": True},
    ],
)
def test_what_is_not_supported_is_refused_by_name(client, extra):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**{"model": SMOL, "messages": QUESTION, **extra})
    assert refusal.value.param == next(iter(extra))


def test_a_wrong_key_or_model_raises_the_packages_own_error():
    with serving(SMOL, "--profile=s0", "--api-key=sesame") as server:
        for key, model, error in [("guess", SMOL, openai.AuthenticationError), ("sesame", "x", openai.NotFoundError)]:
            with pytest.raises(error):
                openai.OpenAI(base_url=f"{server.url}/v1", api_key=key).completions.create(model=model, prompt="a")


def test_litellm_chats_streams_and_knows_a_full_context(smol, monkeypatch):
    # Else importing it downloads a list of prices.
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    litellm = importlib.import_module("litellm")
    litellm.telemetry = False
    request = {"model": f"hosted_vllm/{SMOL}", "api_base": f"{smol.url}/v1", "temperature": 0, "max_tokens": 16}
    whole = litellm.completion(**request, messages=QUESTION).choices[0].message.content
    chunks = litellm.completion(**request, messages=QUESTION, stream=True)
    assert "Paris" in whole and "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole

    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is", "prefix": True}]
    assert litellm.completion(**request, messages=begun).choices[0].message.content.startswith(" Paris")
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**request, messages=[{"role": "user", "content": "hi " * 9000}])
    with pytest.raises(litellm.BadRequestError, match="top_a"):
        litellm.completion(**request, messages=QUESTION, top_a=0.2)


def test_prometheus_can_parse_the_metrics(smol):
    smol.post("/v1/completions", prompt="a")
    samples = {s.name: s.value for f in text_string_to_metric_families(smol.get("/metrics")) for s in f.samples}
    assert samples["mkml_first_token_seconds_count"] >= 1 and samples["vllm:kv_cache_usage_perc"] == 0


def test_lm_eval_runs_a_local_task_through_local_completions(smol, tmp_path):
    facts = [("The capital of France is", "Paris"), ("Dogs bark and cats", "meow"), ("The opposite of hot is", "cold")]
    answers = [answer for _, answer in facts]
    rows = [{"question": question, "choices": answers, "label": index} for index, (question, _) in enumerate(facts)]
    (tmp_path / "facts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "facts.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    settings = f"model={SMOL},base_url={smol.url}/v1/completions,tokenizer_backend=huggingface"
    flags = ["--model=local-completions", f"--model_args={settings}", "--tasks=facts", f"--include_path={tmp_path}"]
    command = ["env", "HF_DATASETS_OFFLINE=1", sys.executable, "-m", "lm_eval", *flags, f"--output_path={tmp_path}/out"]
    subprocess.run(command, check=True)
    [results] = tmp_path.glob("out/**/results*.json")
    assert json.loads(results.read_text())["results"]["facts"]["acc,none"] == 1
