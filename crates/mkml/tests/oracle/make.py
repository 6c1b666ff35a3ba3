#!/usr/bin/env python3
"""Writes llama_cpp.json beside this file: what llama.cpp's DRY, XTC and top-n-sigma samplers give on seeded cases.

Run it with the Python of a conda environment that has gguf and a CPU build of llama.cpp 9222, whose ABI it assumes.
"""

import ctypes as c
import json
import math
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf

Case = dict[str, Any]

PIECES = [
    *"abcdefghijklmnopqrstuvwxyz",
    *[" ", " the", " cat", " sat", " on", " mat", " and", " dog", " ran", ".", ",", "!"],
    *["\n", ":", '"', "*", ".\n", "a:", "*b", ' "', "x:y", "**"],
    *["U", "Us", "er", " Us", "<", "/", ">", "</", ".<", "E", "N", "D", "EN", "-", "=", "->"],
]
PLAIN = range(PIECES.index("\n"))
DEFAULT_BREAKERS = ["\n", ":", '"', "*"]
# Each breaker that spans tokens, with a first token that could also begin it, but has other text in front.
LONG_BREAKERS = {"User:": " Us", "<s>": ".<", "</s>": None, "END": None, "->=": None}
NEUTRAL: Case = {"top_n_sigma": 0.0, "temperature": 1.0, "min_p": 0.0, "top_k": 0, "top_p": 1.0, "xtc_threshold": None}


class Token(c.Structure):
    _fields_ = [("id", c.c_int32), ("logit", c.c_float), ("p", c.c_float)]


class Candidates(c.Structure):
    _fields_ = [("data", c.POINTER(Token)), ("size", c.c_size_t), ("selected", c.c_int64), ("sorted", c.c_bool)]


class ModelParams(c.Structure):
    _fields_ = [("before", c.c_uint64 * 8), ("vocab_only", c.c_bool), ("after", c.c_bool * 7)]


class Handle(c.c_void_p):
    """A pointer that ctypes does not turn into an int, which it would pass back as 32 bits."""


LIBRARY = c.CDLL(str(Path(sys.prefix, "lib", "libllama.so")))


def call(name: str, *args: Any, returns: Any = Handle) -> Any:
    function = LIBRARY[f"llama_{name}"]
    function.restype = returns
    return function(*(c.c_float(arg) if isinstance(arg, float) else arg for arg in args))


def load_vocab() -> Handle:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocab.gguf")
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model("llama")
        writer.add_token_list([piece.replace(" ", "\u2581") for piece in PIECES])
        writer.add_add_space_prefix(False)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        params = call("model_default_params", returns=ModelParams)
        params.vocab_only = True
        model = call("model_load_from_file", bytes(path), params)
    assert model, "llama.cpp refused the vocabulary"
    vocab: Handle = call("model_get_vocab", model)
    return vocab


def tokenize(vocab: Handle, text: str) -> list[int]:
    ids = (c.c_int32 * len(text))()
    count = call("tokenize", vocab, text.encode(), len(text), ids, len(ids), False, False, returns=c.c_int32)
    return list(ids[:count])


def detokenize(vocab: Handle, token: int) -> str:
    text = c.create_string_buffer(16)
    size = call("detokenize", vocab, c.byref(c.c_int32(token)), 1, text, len(text), False, True, returns=c.c_int32)
    return text.raw[:size].decode("ascii")


def apply(samplers: list[Handle], logits: list[float]) -> list[dict[int, float]]:
    """Applies and frees each sampler in turn. Returns the logits of the tokens left after each one."""
    tokens = (Token * len(logits))(*(Token(token, logit, 0) for token, logit in enumerate(logits)))
    candidates = Candidates(tokens, len(tokens), -1, False)
    stages = []
    for sampler in samplers:
        call("sampler_apply", sampler, c.byref(candidates), returns=None)
        call("sampler_free", sampler, returns=None)
        stages.append({t.id: t.logit for t in candidates.data[: candidates.size] if t.logit > -math.inf})
    return stages


def rounded(values: dict[int, float]) -> dict[int, float]:
    return {token: float(f"{value:.7g}") for token, value in sorted(values.items()) if value}


def dry_case(rng: random.Random, vocab: Handle, number: int) -> Case:
    """Repeats a phrase with a few slips. By turns the case has no breakers, the default ones and long ones."""
    words = [[token] for token in rng.sample(PLAIN, rng.randint(2, 5))]
    phrase = rng.choices(words, k=rng.randint(5, 14)) if number % 5 else [words[0]] * rng.randint(8, 40)
    breakers = [[], DEFAULT_BREAKERS, list(LONG_BREAKERS)][number % 3]
    if number % 3 == 2:
        breaker = breakers[number // 3 % len(breakers)]
        spelled = tokenize(vocab, breaker)
        if (head := LONG_BREAKERS[breaker]) and number % 2:
            spelled[0] = PIECES.index(head)
        phrase.insert(rng.randrange(len(phrase)), spelled[:-1] if number % 7 == 0 else spelled)
    else:
        marks = [token for token, piece in enumerate(PIECES) if any(mark in piece for mark in DEFAULT_BREAKERS)]
        if number % 10:
            phrase.insert(rng.randrange(len(phrase)), [marks[number // 3 % len(marks)]])
    context = [token for word in phrase * 24 for token in (rng.choice(words) if rng.random() < 0.04 else word)]
    case: Case = {
        "context": context[: rng.randint(20, 120)],
        "multiplier": rng.choice([0.25, 0.8, 2.0]),
        "base": rng.choice([1.0, 1.1, 1.1, 1.75, 1.75]),
        "allowed_length": rng.choice([0, 1, 2, 2, 4]),
        "last_n": rng.randint(4, 24) if number % 4 == 3 else 1000,
        "breakers": breakers,
    }
    settings = [case[key] for key in ("multiplier", "base", "allowed_length", "last_n")]
    strings = (c.c_char_p * len(breakers))(*(breaker.encode() for breaker in breakers))
    sampler = call("sampler_init_dry", vocab, 4096, *settings, strings, c.c_size_t(len(strings)))
    for token in case["context"]:
        call("sampler_accept", sampler, token, returns=None)
    [logits] = apply([sampler], [0.0] * len(PIECES))
    assert len(logits) == len(PIECES), "a penalty overflowed"
    return case | {"penalties": rounded({token: -logit for token, logit in logits.items()})}


def run_filters(case: Case) -> list[dict[int, float]]:
    min_keep = c.c_size_t(1)
    samplers = [
        call("sampler_init_top_n_sigma", case["top_n_sigma"]),
        call("sampler_init_temp", case["temperature"]),
        call("sampler_init_min_p", case["min_p"], min_keep),
        call("sampler_init_top_k", case["top_k"]),
        call("sampler_init_top_p", case["top_p"], min_keep),
    ]
    if case["xtc_threshold"] is not None:
        samplers.append(call("sampler_init_xtc", 1.0, case["xtc_threshold"], min_keep, 0))
    return apply(samplers, case["logits"])


def near_a_cut_off(case: Case) -> bool:
    """Whether moving any cut-off by 0.2% changes the tokens that a stage keeps."""
    keys = [key for key in ("top_n_sigma", "min_p", "top_p", "xtc_threshold") if case[key] != NEUTRAL[key]]
    moved = [case | {key: case[key] * factor} for key in keys for factor in (0.998, 1.002)]
    return any(run_filters(other) != run_filters(case) for other in moved)


def filter_case(rng: random.Random, settings: Case, above: int | None = None) -> Case:
    """Draws logits until none is near a cut-off and, if given, `above` tokens reach XTC at or over its threshold."""
    while True:
        spread = rng.uniform(0.5, 4)
        drawn = dict.fromkeys(round(rng.gauss(0, spread) * 100) for _ in range(4 * len(PIECES)))
        case: Case = {"logits": [hundredths / 100 for hundredths in drawn][: len(PIECES)]} | NEUTRAL | settings
        *_, before_xtc, kept = run_filters(case)
        if above is not None and above != sum(p >= case["xtc_threshold"] for p in softmax(before_xtc).values()):
            continue
        if not near_a_cut_off(case):
            return case | {"probabilities": rounded(softmax(kept))}


def softmax(logits: dict[int, float]) -> dict[int, float]:
    total = sum(math.exp(logit) for logit in logits.values())
    return {token: math.exp(logit) / total for token, logit in logits.items()}


def main() -> None:
    vocab = load_vocab()
    pieces = [detokenize(vocab, token) for token in range(call("vocab_n_tokens", vocab, returns=c.c_int32))]
    assert pieces == PIECES and len(set(pieces)) == 64
    rng = random.Random(1)
    dry = [dry_case(rng, vocab, number) for number in range(60)]
    filters = [filter_case(rng, {"top_n_sigma": n}) for n in (0.3, 1.0, 1.5, 2.0, 3.0, 8.0)]
    for threshold, above in [(0.02, 12), (0.1, 0), (0.1, 1), (0.1, 2), (0.1, 4), (0.3, 0), (0.3, 2), (0.6, 1)]:
        filters.append(filter_case(rng, {"xtc_threshold": threshold}, above))
    for *settings, xtc_above in [
        (1.0, 3.0, 0.0, 0, 1.0, None, None),
        (2.5, 0.7, 0.1, 0, 1.0, None, None),
        (2.0, 1.5, 0.0, 40, 0.8, None, None),
        (3.0, 2.0, 0.02, 5, 1.0, None, None),
        (1.5, 1.0, 0.0, 0, 1.0, 0.1, 3),
        (0.0, 0.6, 0.05, 0, 1.0, 0.1, 3),
        (0.0, 1.0, 0.0, 3, 1.0, 0.1, 3),
        (0.0, 1.3, 0.0, 0, 0.7, 0.3, 2),
        (2.0, 0.8, 0.02, 10, 0.9, 0.1, 2),
        (2.5, 1.5, 0.05, 20, 0.95, 0.05, 5),
    ]:
        filters.append(filter_case(rng, dict(zip(NEUTRAL, settings, strict=True)), xtc_above))

    def lines(cases: list[Case]) -> str:
        return "[\n" + ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases) + "\n]"

    [package] = Path(sys.prefix, "conda-meta").glob("llama.cpp-*.json")
    head = f'"version":"{package.stem}",\n"pieces":{json.dumps(pieces, separators=(",", ":"))}'
    text = f'{{{head},\n"dry":{lines(dry)},\n"filters":{lines(filters)}}}\n'
    Path(__file__).with_name("llama_cpp.json").write_text(text)


if __name__ == "__main__":
    main()
