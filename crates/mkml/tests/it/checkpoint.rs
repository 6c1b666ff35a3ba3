//! A small generated Mistral checkpoint, with attention sharp enough that a wrong position or mask shows.

use std::collections::HashMap;
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use mkml_core::{Backend, BackendOptions, DeviceChoice, QuantizedModel};
use mkml_flywheel::Flywheel;
use mkml_model::{Capacity, ModelRunner};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::mkml;

/// A token is a byte, or one of these. The model has ids beyond them, which the tokenizer lacks.
pub const BOS: u32 = 256;
pub const EOS: u32 = 257;
pub const VOCABULARY: usize = 270;
pub const HIDDEN: usize = 128;

pub struct Fixture {
    root: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        Self::edited(json!({}), |_, _| {})
    }

    /// With `changes` to its config, and `edit` applied to each tensor's values.
    pub fn edited(changes: Value, edit: impl Fn(&str, &mut [f32])) -> Self {
        let mut config = json!({
            "architectures": ["MistralForCausalLM"], "hidden_size": HIDDEN, "intermediate_size": 192,
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
            "vocab_size": VOCABULARY, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 1e5,
            "sliding_window": null, "hidden_act": "silu", "tie_word_embeddings": false, "eos_token_id": EOS,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let fixture = Self { root: TempDir::new().unwrap() };
        let source = fixture.source();
        fs::create_dir(&source).unwrap();
        fs::write(source.join("config.json"), config.to_string()).unwrap();
        fs::write(source.join("tokenizer.json"), tokenizer().to_string()).unwrap();
        fs::write(source.join("tokenizer_config.json"), r#"{"add_bos_token": true, "bos_token": "<s>"}"#).unwrap();
        candle_core::safetensors::save(&tensors(&config, edit), source.join("model.safetensors")).unwrap();
        fixture
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn source(&self) -> PathBuf {
        self.path("tiny")
    }

    pub fn quantized(&self, profile: &str) -> PathBuf {
        let (out, text) = (self.path(profile), self.path("calibration.txt"));
        fs::write(&text, &mkml_quantizer::TEXT[..600]).unwrap();
        mkml("quantize")
            .arg(self.source())
            .args(["--profile", profile, "--out"])
            .arg(&out)
            .arg("--calibration")
            .arg(text)
            .succeeds();
        out
    }
}

/// On the fastest CPU kernels.
pub fn load(folder: &Path, capacity: Capacity) -> Box<dyn ModelRunner> {
    let mut options = BackendOptions::default();
    options.device = DeviceChoice::Cpu;
    options.threads = NonZeroUsize::new(1);
    QuantizedModel::stored(Flywheel::open(folder).unwrap(), Backend::choose(&options).unwrap()).load(capacity).unwrap()
}

pub fn random_tokens(count: usize, seed: u64) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(..256)).collect()
}

fn tensors(config: &Value, edit: impl Fn(&str, &mut [f32])) -> HashMap<String, Tensor> {
    let size = |key: &str| config[key].as_u64().unwrap() as usize;
    let (hidden, intermediate) = (size("hidden_size"), size("intermediate_size"));
    let [queries, keys] = ["num_attention_heads", "num_key_value_heads"].map(|heads| size(heads) * size("head_dim"));
    let mut shapes =
        vec![("model.embed_tokens".to_owned(), vec![size("vocab_size"), hidden]), ("model.norm".into(), vec![hidden])];
    if config["tie_word_embeddings"] == false {
        shapes.push(("lm_head".into(), vec![size("vocab_size"), hidden]));
    }
    for layer in 0..size("num_hidden_layers") {
        let parts = [
            ("input_layernorm", vec![hidden]),
            ("post_attention_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![queries, hidden]),
            ("self_attn.k_proj", vec![keys, hidden]),
            ("self_attn.v_proj", vec![keys, hidden]),
            ("self_attn.o_proj", vec![hidden, queries]),
            ("mlp.gate_proj", vec![intermediate, hidden]),
            ("mlp.up_proj", vec![intermediate, hidden]),
            ("mlp.down_proj", vec![hidden, intermediate]),
        ];
        shapes.extend(parts.map(|(part, dims)| (format!("model.layers.{layer}.{part}"), dims)));
    }
    // Last, so that the other tensors are the same in every family.
    let class = &config["architectures"][0];
    for layer in 0..size("num_hidden_layers") {
        let mut parts = Vec::new();
        if class == "Qwen2ForCausalLM" || config["attention_bias"] == true {
            parts.extend([("q_proj.bias", queries), ("k_proj.bias", keys), ("v_proj.bias", keys)]);
        }
        if config["attention_bias"] == true {
            parts.push(("o_proj.bias", hidden));
        }
        if class == "Qwen3ForCausalLM" {
            parts.extend([("q_norm", size("head_dim")), ("k_norm", size("head_dim"))]);
        }
        shapes.extend(parts.iter().map(|(part, len)| (format!("model.layers.{layer}.self_attn.{part}"), vec![*len])));
    }
    let mut rng = fastrand::Rng::with_seed(11);
    let tensor = |(name, dims): (String, Vec<usize>)| {
        let value =
            |_| if dims.len() == 1 { 0.5 + rng.f32() } else { (rng.f32() - rng.f32()) * 3.0 / (dims[1] as f32).sqrt() };
        let mut values: Vec<f32> = (0..dims.iter().product()).map(value).collect();
        edit(&name, &mut values);
        let name = if name.ends_with(".bias") { name } else { name + ".weight" };
        (name, Tensor::from_vec(values, dims, &Device::Cpu).unwrap().to_dtype(DType::BF16).unwrap())
    };
    shapes.into_iter().map(tensor).collect()
}

/// Byte-level, with no merges, and with the truncation that a training run might leave.
fn tokenizer() -> Value {
    let mut others = '\u{100}'..;
    let letter =
        |byte: u8| if matches!(byte, 33..=126 | 161..=172 | 174..) { char::from(byte) } else { others.next().unwrap() };
    let vocab: HashMap<char, u32> = (0..=255).map(letter).zip(0..).collect();
    let special = |id: u32, content: &str| json!({ "id": id, "content": content, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false });
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    json!({
        "version": "1.0",
        "truncation": { "max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right" },
        "added_tokens": [special(BOS, "<s>"), special(EOS, "</s>")],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    })
}
