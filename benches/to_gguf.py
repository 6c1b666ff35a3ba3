"""Writes a SmolLM2 or SmolLM3 checkpoint as an f16 GGUF, so that llama.cpp can run the same weights."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open

# llama.cpp's name for each model_type's way of splitting words.
PRE_TOKENIZERS = {"llama": "smollm", "smollm3": "llama-bpe"}


def interleave_rotary(weight: Any, heads: int) -> Any:
    """Hugging Face pairs dimension i with i + d/2; GGUF pairs neighbours."""
    halves = weight.reshape(heads, 2, -1, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def add_tokenizer(out: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"] | {token["content"]: token["id"] for token in spec["added_tokens"]}
    special = {token["id"] for token in spec["added_tokens"] if token["special"]}
    kinds = [gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocab))]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(PRE_TOKENIZERS[config["model_type"]])
    out.add_token_list(sorted(vocab, key=vocab.get))
    out.add_token_types(kinds)
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    if template := json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template"):
        out.add_chat_template(template)


def weights(folder: Path) -> Iterator[tuple[str, Any]]:
    for shard in sorted(folder.glob("model*.safetensors")):
        with safe_open(shard, "np") as tensors:
            for name in tensors.offset_keys():
                yield name, tensors.get_tensor(name).astype(np.float32)


def download(repo: str) -> Path:
    """Asks for each file by name, since a mirror may have no listing."""
    try:
        index = json.loads(Path(hf_hub_download(repo, "model.safetensors.index.json")).read_text())
        shards = set(index["weight_map"].values())
    except EntryNotFoundError:
        shards = {"model.safetensors"}
    for name in [*shards, "tokenizer.json", "tokenizer_config.json"]:
        hf_hub_download(repo, name)
    return Path(hf_hub_download(repo, "config.json")).parent


def convert(repo: str, target: Path) -> None:
    folder = download(repo)
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    out = gguf.GGUFWriter(target, config["model_type"], use_temp_file=True)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(heads)
    out.add_head_count_kv(kv_heads)
    out.add_rope_dimension_count(config["hidden_size"] // heads)
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_vocab_size(config["vocab_size"])
    add_tokenizer(out, folder, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in weights(folder):
        if "q_proj" in name or "k_proj" in name:
            weight = interleave_rotary(weight, heads if "q_proj" in name else kv_heads)
        stored = weight.astype(np.float16) if weight.ndim == 2 else weight
        out.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
