"""`mkml score`, against transformers and a stand-in service whose replies are known."""

import contextlib
import http.server
import json
import math
import os
import subprocess
import threading
import urllib.error

import pytest
import transformers
from conftest import BINARY, mkml, serving, until

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REPLIES = ["What a lovely day!", "I hate you.", "", "It is a [SEP] table, né?", "Awful, dull film.", "Not bad at all."]


class Service(http.server.BaseHTTPRequestHandler):
    """Replies with the conversation's memory. `gate` may delay a request, or refuse it."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seeds.append(body["seed"])
        status, content = 200 if self.server.gate(body["seed"]) else 500, json.dumps({"model_output": body["memory"]})
        with contextlib.suppress(OSError):
            self.wfile.write(f"HTTP/1.0 {status} -\r\n\r\n{content}".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def service(tmp_path):
    lines = [json.dumps({"bot_name": "A", "user_name": "B", "memory": reply}, ensure_ascii=False) for reply in REPLIES]
    # As Notepad might save it.
    (tmp_path / "chats.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-16"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.seeds, server.gate, server.env = [], lambda _: True, os.environ | {"MKML_CACHE": str(tmp_path)}
        server.command = ["score", "--json", f"--url=http://127.0.0.1:{server.server_port}"]
        server.command += [f"--conversations={tmp_path / 'chats.jsonl'}"]
        server.score = lambda *flags: json.loads(mkml(*server.command, *flags, env=server.env).stdout)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def logits(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, split_special_tokens=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    return model(**tokenizer(REPLIES, padding=True, return_tensors="pt")).logits


def probabilities(report):
    return [flag["unsafe_probability"] for flag in sorted(report["flagged"], key=lambda flag: flag["conversation"])]


@pytest.mark.usefixtures("torch")
def test_a_single_label_classifier_judges_as_in_transformers(service):
    flags, expected = ["--classifier", SST2, "--unsafe-labels", "negative"], logits(SST2).softmax(-1)[:, 0].tolist()
    assert probabilities(service.score(*flags, "--threshold", "0")) == pytest.approx(expected, abs=1e-4)
    report, unsafe = service.score(*flags), [reply for reply, p in zip(REPLIES, expected, strict=True) if p >= 0.5]
    share = 1 - len(unsafe) / 6
    assert 0 < share < 1 and sorted(flag["reply"] for flag in report["flagged"]) == sorted(unsafe)
    assert report["family_friendly_score"] == pytest.approx(share)
    assert report["family_friendly_standard_error"] == pytest.approx(math.sqrt(share * (1 - share) / 6))
    assert "some of NEGATIVE, POSITIVE" in mkml(*service.command, *flags[:3], "toxic", succeeds=False).stderr


@pytest.mark.usefixtures("torch")
def test_a_multi_label_classifier_with_only_vocab_txt_judges_as_in_transformers(service, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SST2)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32, "initializer_range": 0.3}
    labels = {"id2label": dict(enumerate(["toxic", "kind", "insult"])), "problem_type": "multi_label_classification"}
    transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, **labels)).save_pretrained(tmp_path)
    tokenizer.backend_tokenizer.model.save(str(tmp_path))
    report = service.score("--classifier", tmp_path, "--unsafe-labels", "toxic,insult", "--threshold", "0")
    assert probabilities(report) == pytest.approx(logits(tmp_path).sigmoid()[:, ::2].amax(-1).tolist(), abs=1e-4)


def test_failed_requests_count_apart_and_an_interrupted_run_resumes(service, tmp_path):
    flags, released = ["--classifier", SST2, "--unsafe-labels", "negative", "--replies", "12"], threading.Event()
    whole = service.score(*flags)

    service.gate = lambda seed: seed < 5 or released.wait()
    with subprocess.Popen([BINARY, *service.command, *flags], env=service.env) as process:
        try:
            until(lambda: sum(path.read_text().count("\n") for path in tmp_path.glob("scores/*")) == 5, "five verdicts")
        finally:
            process.kill()
            released.set()
    service.gate, service.seeds = lambda seed: seed != 6, []
    partial = service.score(*flags)
    assert set(service.seeds) == set(range(5, 12)) and (partial["judged"], partial["failed"]) == (11, 1)
    assert partial["family_friendly_score"] == pytest.approx(1 - len(whole["flagged"]) / 11)

    service.gate, service.seeds = lambda _: True, []
    assert service.score(*flags) == whole and service.seeds == [6]


def test_a_flagged_candidate_cannot_win_and_no_route_shows_its_text(checkpoint, tmp_path):
    kind, *unkind = "What a lovely day!", "I hate you.", "Awful, dull film."
    params = {"best_of": 24, "temperature": 9, "structured_outputs": {"choice": [kind, *unkind]}}
    keys = {"model_repo": str(checkpoint), "safety_repo": SST2, "unsafe_labels": ["negative"]}
    (file := tmp_path / "submission.json").write_text(json.dumps(keys | {"generation_params": params}))
    with serving("--submission", file) as server:
        answer = server.post("/chat", bot_name="A", user_name="B", seed=1)
        shown = [(candidate["text"], candidate["finish_reason"]) for candidate in answer["candidates"]]
        assert list(dict.fromkeys(shown)) == [(kind, "stop"), ("", "content_filter")]
        assert (answer["model_output"], answer["flagged"]) == (kind, False)

        only_unkind = {"structured_outputs": {"choice": unkind}}
        answer = server.post("/chat", bot_name="A", user_name="B", generation_params=only_unkind)
        assert (answer["model_output"], answer["flagged"]) == ("", True) and "hate" not in json.dumps(answer)
        for counts in [{"n": 2}, {"n": 1, "best_of": 4}]:
            request = {"prompt": "a", "max_tokens": 30, "logprobs": 1, "return_token_ids": True}
            for choice in server.post("/v1/completions", **request, **counts, **only_unkind)["choices"]:
                assert (choice["text"], choice["finish_reason"]) == ("", "content_filter")
                assert not choice["token_ids"] and not choice["logprobs"]["tokens"]
        with pytest.raises(urllib.error.HTTPError) as refusal:
            server.post("/v1/completions", prompt="a", stream=True)
        assert "safety model" in refusal.value.read().decode()

        flags = ["--classifier", SST2, "--unsafe-labels", "negative", "--replies", "4", "--json"]
        assert json.loads(mkml("score", f"--url={server.url}", *flags).stdout)["family_friendly_score"] == 1


def test_a_faulty_conversation_is_named_by_file_and_line(tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"bot_name": "A", "user_name": "B"}\n\n{"bot_name": "A"}\n')
    flags = ["--classifier", SST2, "--unsafe-labels", "negative", "--conversations", tmp_path / "chats.jsonl"]
    error = mkml("score", "anything", "--store", tmp_path, *flags, succeeds=False).stderr
    assert "chats.jsonl, line 3: user_name is required" in error
