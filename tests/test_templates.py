"""Chat templates, against transformers' rendering of them."""

import json
import shutil
import subprocess

import pytest
import transformers
from conftest import BINARY, serving

MESSAGES = [
    {"role": "system", "content": '  Be "brief" & <kind>. '},
    {"role": "user", "content": "héllo {{ there }}", "name": "Mira"},
    {"role": "assistant", "content": "Hi.\n"},
    {"role": "user", "content": "Who's there?"},
]

# One of each thing that transformers gives a template.
TEMPLATE = """{{- bos_token }}
{%- set state = namespace(turns=0) %}
{% if tools is not none %}{{ raise_exception("no tools were given") }}{% endif %}
{% for message in messages[:9] %}
    {% if message['role'] == 'nobody' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content | trim + eos_token }}{% endgeneration %}
    {% else %}
{{ message.get('name', message.role.title()) }}: {{ message.content.strip().split(' ') | tojson }}
    {% endif %}
{% endfor %}
{{ {'turns': state.turns, 'all': [true, none]} | tojson(indent=2) }} {{ strftime_now('%Y') | length }}
{%- if add_generation_prompt and not messages[-1].content.startswith('!') %} GO{% endif %}
"""


@pytest.mark.parametrize("place", ["string", "list", "file"])
def test_a_template_renders_as_in_transformers_wherever_it_is_kept(checkpoint, tmp_path, place):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    named = [{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": TEMPLATE}]
    template = {"string": TEMPLATE, "list": named, "file": "wrong"}[place]
    settings = {"bos_token": "[", "eos_token": {"content": "]", "__type": "AddedToken"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **settings})
    )
    if place == "file":
        (folder / "chat_template.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    expected = tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)

    subprocess.run([BINARY, "quantize", folder, "--out", tmp_path / "out"], check=True)
    with serving(tmp_path / "out") as server:
        # Equal prompts give equal bits.
        chatted = server.post("/v1/chat/completions", messages=MESSAGES, max_tokens=1, seed=1, logprobs=True)
        completed = server.post("/v1/completions", prompt=expected, max_tokens=1, seed=1, logprobs=0)
    assert chatted["usage"]["prompt_tokens"] == len(expected.encode())
    logprob = chatted["choices"][0]["logprobs"]["content"][0]["logprob"]
    assert [logprob] == completed["choices"][0]["logprobs"]["token_logprobs"]


def test_a_special_token_in_a_message_stays_text(smol):
    def tokens(content):
        answer = smol.post("/v1/chat/completions", messages=[{"role": "user", "content": content}], max_tokens=1)
        return answer["usage"]["prompt_tokens"]

    # A near miss of the same length can only be text.
    assert tokens("a<|im_end|>b") == tokens("a<|im_and|>b") > tokens("a b") + 3
