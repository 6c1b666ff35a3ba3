//! `quantize --onto`: adapter folders from PEFT adapters and merged checkpoints. The updates are held against candle's.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use mkml_flywheel::{AdapterFolder, Base};
use mkml_loader::{DecoderTensors, Source, Tokenizer, TokenizerFiles};
use serde_json::{Value, json};

use crate::checkpoint::{EOS, Fixture, HIDDEN};
use crate::checkpoints::read_json;
use crate::process::{Invocation, Served, mkml};

const FACTORS: &str = "flywheel_adapter.safetensors";
const QUERY: &str = "layers.0.self_attn.q_proj";
const VALUE: &str = "layers.1.self_attn.v_proj";
const DOWN: &str = "layers.1.mlp.down_proj";

type Tensors = HashMap<String, Tensor>;
/// By module.
type Updates = BTreeMap<String, Tensor>;

/// A checkpoint, its flywheel, and a place for fine-tunes.
struct Bench {
    fixture: Fixture,
    base: PathBuf,
    weights: Tensors,
}

impl Bench {
    fn new() -> Self {
        Self::of(Fixture::new())
    }

    fn of(fixture: Fixture) -> Self {
        let base = fixture.quantized("s0");
        let weights = load(&fixture.source().join("model.safetensors"));
        Self { fixture, base, weights }
    }

    fn out(&self) -> PathBuf {
        self.fixture.path("out")
    }

    fn onto(&self, source: &Path) -> Invocation {
        mkml("quantize").arg(source).arg("--onto").arg(&self.base).arg("--out").arg(self.out())
    }

    fn extract(&self, merged: &Path) -> Invocation {
        self.onto(merged).arg("--force").arg("--base").arg(self.fixture.source())
    }

    fn weight(&self, module: &str) -> &Tensor {
        &self.weights[&format!("model.{module}.weight")]
    }

    fn fresh_folder(&self, name: &str) -> PathBuf {
        let folder = self.fixture.path(name);
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder).unwrap();
        folder
    }

    /// Random factors, under PEFT's names.
    fn factors(&self, ranks: &[(&str, usize)]) -> Tensors {
        let mut tensors = Tensors::new();
        for (seed, &(module, rank)) in (0..).zip(ranks) {
            let (rows, columns) = self.weight(module).dims2().unwrap();
            tensors.insert(format!("base_model.model.model.{module}.lora_A.weight"), random(rank, columns, seed));
            tensors.insert(format!("base_model.model.model.{module}.lora_B.weight"), random(rows, rank, seed + 100));
        }
        tensors
    }

    fn peft(&self, changes: Value, tensors: &Tensors) -> PathBuf {
        let folder = self.fresh_folder("peft");
        let path = folder.join("adapter_config.json");
        let config = json!({ "peft_type": "LORA", "lora_alpha": 8, "base_model_name_or_path": self.fixture.source() });
        fs::write(&path, config.to_string()).unwrap();
        edit_json(&path, |config| config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone()));
        candle_core::safetensors::save(tensors, folder.join("adapter_model.safetensors")).unwrap();
        folder
    }

    /// Updates of these ranks, each `size` of its matrix's norm.
    fn updates(&self, ranks: &[(&str, usize)], size: f64) -> Updates {
        let update = |(seed, &(module, rank)): (u64, &(&str, usize))| {
            let (rows, columns) = self.weight(module).dims2().unwrap();
            let product = random(rows, rank, seed).matmul(&random(rank, columns, seed + 100)).unwrap();
            (module.to_owned(), scaled_to(&product, size * norm(self.weight(module))))
        };
        (0..).zip(ranks).map(update).collect()
    }

    /// A change to every weight of a matrix, with no structure.
    fn noise(&self, module: &str, size: f64) -> Tensor {
        let (rows, columns) = self.weight(module).dims2().unwrap();
        scaled_to(&random(rows, columns, 7), size * norm(self.weight(module)))
    }

    /// Adds the updates in f32, and then casts every tensor to each of `types` in turn.
    fn merged(&self, updates: &Updates, types: &[DType]) -> PathBuf {
        let folder = self.fresh_folder("merged");
        copy_files(&self.fixture.source(), &folder);
        let mut tensors = self.weights.clone();
        for (module, update) in updates {
            let name = [format!("model.{module}.weight"), format!("model.{module}"), format!("{module}.weight")];
            let name = name.into_iter().find(|name| tensors.contains_key(name)).unwrap();
            let sum = (&tensors[&name] + update).unwrap();
            tensors.insert(name, sum);
        }
        for tensor in tensors.values_mut() {
            *tensor = types.iter().fold(tensor.clone(), |tensor, &dtype| tensor.to_dtype(dtype).unwrap());
        }
        candle_core::safetensors::save(&tensors, folder.join("model.safetensors")).unwrap();
        folder
    }

    /// The output must hold these updates and no others, each to within a share of its norm.
    fn assert_holds(&self, expected: &Updates, tolerance: f64) {
        let factors = load(&self.out().join(FACTORS));
        assert_eq!(factors.len(), 2 * expected.len());
        for (module, update) in expected {
            let product = factors[&format!("{module}.b")].matmul(&factors[&format!("{module}.a")]).unwrap();
            let error = norm(&(product - update).unwrap()) / norm(update);
            assert!(error < tolerance, "{module} is off by {error}");
        }
    }

    fn rank(&self, module: &str) -> usize {
        load(&self.out().join(FACTORS))[&format!("{module}.a")].dims()[0]
    }

    /// What a server would make of the output's small files.
    fn tokenizer_files(&self) -> TokenizerFiles {
        let files = AdapterFolder::open(&self.out()).unwrap().small_files;
        TokenizerFiles::of_adapter(&self.out(), files, &Base::open(&self.base).unwrap()).unwrap()
    }
}

/// In f32.
fn load(path: &Path) -> Tensors {
    let tensors = candle_core::safetensors::load(path, &Device::Cpu).unwrap();
    tensors.into_iter().map(|(name, tensor)| (name, tensor.to_dtype(DType::F32).unwrap())).collect()
}

fn random(rows: usize, columns: usize, seed: u64) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values = (0..rows * columns).map(|_| rng.f32() - rng.f32()).collect();
    Tensor::from_vec::<_, f32>(values, (rows, columns), &Device::Cpu).unwrap()
}

fn norm(tensor: &Tensor) -> f64 {
    f64::from(tensor.sqr().unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap()).sqrt()
}

fn scaled_to(tensor: &Tensor, target: f64) -> Tensor {
    (tensor * (target / norm(tensor))).unwrap()
}

fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut content = read_json(path);
    edit(&mut content);
    fs::write(path, content.to_string()).unwrap();
}

fn copy_files(from: &Path, to: &Path) {
    for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
        fs::write(to.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
}

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

#[track_caller]
fn assert_says(log: &str, expected: &[&str]) {
    assert!(expected.iter().all(|words| log.contains(words)), "{expected:?} is not in: {log}");
}

#[test]
fn a_peft_adapter_keeps_its_ranks_and_scales_and_needs_none_of_the_bases_weights() {
    let bench = Bench::new();
    let factors = bench.factors(&[(QUERY, 4), (VALUE, 16), (DOWN, 1)]);
    fs::remove_dir_all(bench.fixture.source()).unwrap();
    fs::remove_file(bench.base.join("flywheel_model.0.safetensors")).unwrap();

    for (use_rslora, scales) in [(false, [2.0, 0.25, 8.0]), (true, [4.0, 1.0, 8.0])] {
        let config = json!({ "alpha_pattern": { "v_proj": 4 }, "use_rslora": use_rslora });
        let summary = bench.onto(&bench.peft(config, &factors)).arg("--force").json();
        let update = |(module, scale): (&str, f64)| {
            let half = |half: &str| &factors[&format!("base_model.model.model.{module}.lora_{half}.weight")];
            (module.to_owned(), (half("B").matmul(half("A")).unwrap() * scale).unwrap())
        };
        bench.assert_holds(&[QUERY, VALUE, DOWN].into_iter().zip(scales).map(update).collect(), 0.005);
        assert_eq!([&summary["min_rank"], &summary["max_rank"], &summary["matrices"]], [1, 16, 3]);
    }
    let log = bench.onto(&bench.fixture.path("peft")).args(["--force", "--max-lora-rank", "8"]).fails();
    assert_says(&log, &["has rank 16", "--max-lora-rank is 8"]);
}

#[test]
fn what_a_peft_adapter_has_beyond_the_projections_is_refused_by_name() {
    let bench = Bench::new();
    let factors = bench.factors(&[(QUERY, 4)]);
    let refusal = |config: Value, tensors: &Tensors| bench.onto(&bench.peft(config, tensors)).fails().to_lowercase();
    let settings = [
        ("use_dora", json!(true)),
        ("lora_bias", json!(true)),
        ("alpha_pattern", json!({ "(?!x)q_proj": 64 })),
        ("alpha_pattern", json!({ "q_proj": "64" })),
        ("init_lora_weights", json!("pissa")),
        ("modules_to_save", json!(["lm_head"])),
        ("trainable_token_indices", json!([3])),
    ];
    for (key, value) in settings {
        assert_says(&refusal(json!({ key: value }), &factors), &[key, "quantize it whole"]);
    }
    let names = [
        "model.embed_tokens.lora_embedding_A",
        "model.embed_tokens.weight",
        "lm_head.lora_A.weight",
        "model.layers.0.self_attn.q_proj.base_layer.bias",
        "model.layers.0.self_attn.q_proj.lora_magnitude_vector",
    ];
    for name in names {
        let mut tensors = factors.clone();
        tensors.insert(format!("base_model.model.{name}"), random(4, HIDDEN, 0));
        assert_says(&refusal(json!({}), &tensors), &[&name.to_lowercase(), "quantize it whole"]);
    }

    let a = format!("base_model.model.model.{QUERY}.lora_A.weight");
    for (broken, expected) in [(random(4, 64, 0), "does not fit"), ((&factors[&a] * f64::NAN).unwrap(), "nan")] {
        let mut tensors = factors.clone();
        tensors.insert(a.clone(), broken);
        assert_says(&refusal(json!({}), &tensors), &[QUERY, expected]);
    }
    assert_says(&refusal(json!({}), &Tensors::new()), &["no factors"]);
    assert!(!bench.out().exists());
}

#[test]
fn a_folder_of_the_same_name_and_other_weights_is_another_base() {
    let bench = Bench::new();
    let other = Bench::of(Fixture::edited(json!({}), |name, values| {
        if name.ends_with("1.self_attn.v_proj") {
            values.reverse();
        }
    }));
    let peft = bench.peft(json!({}), &bench.factors(&[(QUERY, 4)]));
    assert_says(&other.onto(&peft).fails(), &["another base"]);
    bench.onto(&peft).succeeds();
    assert_says(&other.onto(&bench.out()).fails(), &["another base"]);
    let longer = Bench::of(Fixture::edited(json!({ "rope_theta": 1e7 }), |_, _| {}));
    assert_says(&longer.onto(&bench.out()).fails(), &["another base", "rope"]);
    let merged = bench.merged(&bench.updates(&[(QUERY, 4)], 0.1), &[DType::BF16]);
    assert_says(&bench.onto(&merged).arg("--force").fails(), &["original weights", "--base"]);
    let log = bench.onto(&merged).arg("--force").arg("--base").arg(other.fixture.source()).fails();
    assert_says(&log, &["was not made from the weights in"]);

    // Another profile is the same base, and so is a copy in another type under another name.
    let onto_q4 = mkml("quantize").arg(bench.out()).arg("--onto").arg(bench.fixture.quantized("q4"));
    onto_q4.arg("--out").arg(bench.fixture.path("for-q4")).succeeds();
    let copy = bench.merged(&Updates::new(), &[DType::F32]);
    let peft = bench.peft(json!({ "base_model_name_or_path": copy }), &bench.factors(&[(QUERY, 4)]));
    bench.onto(&peft).arg("--force").succeeds();
}

#[test]
fn a_base_that_is_not_at_hand_is_known_by_its_name_and_commit() {
    const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
    let bench = Bench::new();
    edit_json(&bench.base.join("flywheel.json"), |manifest| {
        manifest["source"]["name"] = "acme/Tiny".into();
        manifest["source"]["commit"] = COMMIT.into();
    });
    let factors = bench.factors(&[(QUERY, 4)]);
    let naming = |name: Option<&str>, revision: Option<&str>| {
        let peft = bench.peft(json!({ "base_model_name_or_path": name, "revision": revision }), &factors);
        bench.onto(&peft).arg("--force").env("HF_HUB_OFFLINE", "1")
    };
    let snapshot = |commit: &str| format!("/cache/hub/models--acme--Tiny/snapshots/{commit}/");

    for (name, revision) in [("acme/tiny", None), ("acme/Tiny", Some(COMMIT)), (&snapshot(COMMIT), None)] {
        assert!(!naming(Some(name), revision).succeeds().1.contains("WARN"));
    }
    assert_says(&naming(Some("/absent/Tiny"), None).succeeds().1, &["WARN", "its name alone"]);

    let later = "f".repeat(40);
    let others = [
        ("acme/Tiny-Instruct", None),
        ("someone/Tiny", None),
        ("unsloth/Tiny-bnb-4bit", None),
        ("acme/Tiny", Some(&*later)),
        (&snapshot(&later), None),
    ];
    for (name, revision) in others {
        assert_says(&naming(Some(name), revision).fails(), &["another base", "--base acme/Tiny"]);
        naming(Some(name), revision).args(["--base", "acme/Tiny"]).succeeds();
    }
    assert_says(&naming(None, None).fails(), &["does not name its base"]);
    assert_says(&naming(Some("acme/Tiny"), None).args(["--base", "acme/Large"]).fails(), &["another base"]);
}

#[test]
fn a_base_of_format_1_or_no_flywheel_is_refused() {
    let onto = |base: PathBuf| mkml("quantize").arg(stored("adapter-v1/adapter")).arg("--onto").arg(base).fails();
    assert_says(&onto(stored("v1/s0")), &["format 1", "--force"]);
    assert_says(&onto(stored("v1")), &["has no flywheel.json"]);
}

#[test]
fn a_fine_tune_keeps_its_own_template_and_eos_and_takes_the_rest_from_the_base() {
    let bench = Bench::new();
    let peft = bench.peft(json!({}), &bench.factors(&[(QUERY, 4)]));
    fs::write(peft.join("tokenizer_config.json"), r#"{"chat_template": "its own"}"#).unwrap();
    fs::write(peft.join("generation_config.json"), r#"{"eos_token_id": [10]}"#).unwrap();
    bench.onto(&peft).succeeds();
    assert!(!bench.out().join("tokenizer.json").exists());
    // A file that the manifest does not list has no say.
    fs::write(bench.out().join("chat_template.jinja"), "a stray").unwrap();

    let tokenizer_files = bench.tokenizer_files();
    assert_eq!(tokenizer_files.chat_template().unwrap().unwrap(), "its own");
    assert_eq!(Tokenizer::new(&tokenizer_files).unwrap().end_tokens(), [10, EOS]);

    let fixture = Fixture::new();
    fs::write(fixture.source().join("generation_config.json"), r#"{"eos_token_id": 100}"#).unwrap();
    let bench = Bench::of(fixture);
    let merged = bench.merged(&Updates::new(), &[DType::BF16]);
    fs::remove_file(merged.join("generation_config.json")).unwrap();
    bench.extract(&merged).succeeds();
    assert_eq!(Tokenizer::new(&bench.tokenizer_files()).unwrap().end_tokens(), [EOS]);
}

#[test]
fn a_tokenizer_or_config_that_was_only_saved_again_is_the_same_and_a_changed_one_is_refused() {
    let bench = Bench::new();
    let edited = |file: &str, edit: fn(&mut Value)| {
        let merged = bench.merged(&bench.updates(&[(QUERY, 4)], 0.1), &[DType::BF16]);
        edit_json(&merged.join(file), edit);
        bench.extract(&merged)
    };
    let resaved = edited("tokenizer.json", |tokenizer| {
        tokenizer["truncation"] = Value::Null;
        tokenizer["pre_tokenizer"]["trim_offsets"] = true.into();
    });
    assert!(!resaved.succeeds().1.contains("WARN"));
    let composing = edited("tokenizer.json", |tokenizer| tokenizer["normalizer"] = json!({ "type": "NFC" }));
    assert_says(&composing.succeeds().1, &["WARN", "Using the base's tokenizer"]);
    let without_bos = edited("tokenizer_config.json", |settings| settings["add_bos_token"] = false.into());
    assert_says(&without_bos.succeeds().1, &["WARN", "Using the base's tokenizer"]);
    edited("config.json", |config| {
        let theta = config.as_object_mut().unwrap().remove("rope_theta");
        config["rope_parameters"] = json!({ "rope_type": "default", "rope_theta": theta });
        config["max_position_embeddings"] = 512.into();
    })
    .succeeds();

    type Edit = fn(&mut Value);
    let changes: [(&str, Edit, &str); 7] = [
        (
            "tokenizer.json",
            |tokenizer| {
                tokenizer["normalizer"] = json!({ "type": "Replace", "pattern": { "String": "*" }, "content": "" })
            },
            "drops or replaces",
        ),
        ("tokenizer.json", |tokenizer| tokenizer["added_tokens"][1]["content"] = "<|end|>".into(), "token 257"),
        ("tokenizer.json", |tokenizer| tokenizer["normalizer"] = json!({ "type": "Lowercase" }), "other ids"),
        ("tokenizer_config.json", |settings| settings["pad_token"] = "<pad>".into(), "adds \"<pad>\""),
        ("config.json", |config| config["rope_theta"] = 1e6.into(), "rope"),
        ("config.json", |config| config["sliding_window"] = 64.into(), "window"),
        ("config.json", |config| config["rms_norm_eps"] = 1e-6.into(), "rms_norm_eps"),
    ];
    for (file, edit, expected) in changes {
        assert_says(&edited(file, edit).fails(), &[expected, "rank", "Quantize it whole"]);
    }
}

#[test]
fn a_merge_in_any_precision_gives_back_its_updates_and_their_ranks() {
    // Some weights are too small for f16, so that a cast changes them.
    let bench = Bench::of(Fixture::edited(json!({}), |_, values| values[0] *= 1e-5));
    let updates = bench.updates(&[(QUERY, 16), (VALUE, 1), (DOWN, 5)], 0.07);
    let cases: [(&[DType], f64); 4] =
        [(&[DType::BF16], 0.02), (&[DType::F16], 0.005), (&[DType::F32], 0.005), (&[DType::BF16, DType::F32], 0.02)];
    for (types, tolerance) in cases {
        bench.extract(&bench.merged(&updates, types)).succeeds();
        bench.assert_holds(&updates, tolerance);
        assert_eq!([QUERY, VALUE, DOWN].map(|module| bench.rank(module)), [16, 1, 5], "{types:?}");
    }

    let merged = bench.merged(&updates, &[DType::BF16]);
    bench.extract(&merged).args(["--max-lora-rank", "16", "--threads", "1"]).succeeds();
    let alone = fs::read(bench.out().join(FACTORS)).unwrap();
    bench.extract(&merged).args(["--max-lora-rank", "16", "--threads", "3"]).succeeds();
    assert!(fs::read(bench.out().join(FACTORS)).unwrap() == alone);
    let log = bench.extract(&merged).args(["--max-lora-rank", "15"]).fails();
    assert_says(&log, &[QUERY, "rank above 15", "Quantize it whole"]);
}

#[test]
fn a_merge_onto_a_base_in_f32_may_round_the_base_first() {
    let fixture = Fixture::new();
    let path = fixture.source().join("model.safetensors");
    let finer = load(&path).into_iter().map(|(name, tensor)| (name, (tensor * 1.0371).unwrap()));
    candle_core::safetensors::save(&finer.collect::<Tensors>(), &path).unwrap();
    let mut bench = Bench::of(fixture);
    for tensor in bench.weights.values_mut() {
        *tensor = tensor.to_dtype(DType::BF16).unwrap().to_dtype(DType::F32).unwrap();
    }
    let updates = bench.updates(&[(DOWN, 8)], 0.07);
    bench.extract(&bench.merged(&updates, &[DType::BF16])).succeeds();
    bench.assert_holds(&updates, 0.02);
}

#[test]
fn an_update_that_the_merge_mostly_rounded_away_is_found() {
    let bench = Bench::new();
    let updates = bench.updates(&[(QUERY, 4), (DOWN, 2)], 0.001);
    let merged = bench.merged(&updates, &[DType::BF16]);
    let left =
        (&load(&merged.join("model.safetensors"))[&format!("model.{QUERY}.weight")] - bench.weight(QUERY)).unwrap();
    assert!(norm(&(left - &updates[QUERY]).unwrap()) > 0.7 * norm(&updates[QUERY]));
    bench.extract(&merged).succeeds();
    bench.assert_holds(&updates, 0.5);
}

#[test]
fn a_full_fine_tune_is_refused_for_its_rank_however_slight() {
    let bench = Bench::new();
    let sizes = [(0.05, DType::BF16), (0.003, DType::BF16), (0.001, DType::BF16), (0.0001, DType::BF16)];
    for (size, dtype) in sizes.into_iter().chain([(0.0001, DType::F16), (0.00001, DType::F32)]) {
        let merged = bench.merged(&[(VALUE.into(), bench.noise(VALUE, size))].into(), &[dtype]);
        assert_says(&bench.extract(&merged).fails(), &[VALUE, "rank", "Quantize it whole"]);
    }
    // Nor does it hide behind a LoRA.
    let both = (&bench.updates(&[(QUERY, 8)], 0.07)[QUERY] + bench.noise(QUERY, 0.004)).unwrap();
    let merged = bench.merged(&[(QUERY.into(), both)].into(), &[DType::BF16]);
    assert_says(&bench.extract(&merged).fails(), &[QUERY, "rank"]);
    assert!(!bench.out().exists());
}

#[test]
fn a_merge_that_changed_more_than_the_projections_is_refused_by_name() {
    let bench =
        Bench::of(Fixture::edited(json!({ "architectures": ["Qwen3ForCausalLM"], "attention_bias": true }), |_, _| {}));
    let names = [
        "model.embed_tokens.weight",
        "lm_head.weight",
        "model.norm.weight",
        "model.layers.1.post_attention_layernorm.weight",
        "model.layers.1.self_attn.k_norm.weight",
        "model.layers.1.self_attn.o_proj.bias",
    ];
    for name in names {
        let mut values = vec![0.0f32; bench.weights[name].elem_count()];
        values[bench.weights[name].elem_count() / 3] = 0.1;
        let change = Tensor::from_vec(values, bench.weights[name].shape(), &Device::Cpu).unwrap();
        let module = name.trim_start_matches("model.").trim_end_matches(".weight");
        let merged = bench.merged(&[(module.into(), change)].into(), &[DType::BF16]);
        assert_says(&bench.extract(&merged).fails(), &[name, "Quantize it whole"]);
    }
    let broken = (bench.weight(QUERY) * f64::NAN).unwrap();
    let merged = bench.merged(&[(QUERY.into(), broken)].into(), &[DType::BF16]);
    assert_says(&bench.extract(&merged).fails(), &[QUERY, "not finite"]);

    let (_, log) = bench.extract(&bench.merged(&Updates::new(), &[DType::BF16])).succeeds();
    assert_says(&log, &["has the base's own weights"]);
    bench.assert_holds(&Updates::new(), 0.0);
}

#[test]
fn a_rerun_does_nothing_and_only_an_earlier_adapter_is_replaced() {
    let bench = Bench::new();
    let peft = bench.peft(json!({}), &bench.factors(&[(QUERY, 4)]));
    fs::write(peft.join("chat_template.jinja"), "the first").unwrap();
    let made = bench.onto(&peft).json();
    fs::write(bench.out().join("submission.json"), "{}").unwrap();
    assert_says(&bench.onto(&peft).succeeds().1, &["already an adapter"]);
    assert_eq!(mkml("inspect").arg(bench.out()).json(), made);
    assert_says(&mkml("inspect").arg(bench.out()).succeeds().0, &["base       tiny", "rank 4", "self_attn.q_proj"]);
    assert_says(&mkml("serve").arg(bench.out()).args(["--port", "0"]).fails(), &["is an adapter", "--lora-modules"]);

    let peft = bench.peft(json!({}), &bench.factors(&[(QUERY, 2)]));
    assert_says(&bench.onto(&peft).fails(), &["another adapter", "--force"]);
    assert_eq!(bench.rank(QUERY), 4);
    bench.onto(&peft).arg("--force").succeeds();
    assert_eq!(bench.rank(QUERY), 2);
    assert!(bench.out().join("submission.json").exists() && !bench.out().join("chat_template.jinja").exists());

    for theirs in [&bench.base, &bench.fixture.source(), &peft] {
        let over = mkml("quantize").arg(&peft).arg("--onto").arg(&bench.base).args(["--force", "--out"]).arg(theirs);
        assert_says(&over.fails(), &["refusing to write"]);
    }
    let whole = mkml("quantize").arg(bench.fixture.source()).args(["--force", "--out"]).arg(bench.out());
    assert_says(&whole.fails(), &["refusing to write"]);
}

#[test]
fn an_adapter_of_version_1_opens_with_its_factors_and_template() {
    let adapter = AdapterFolder::open(&stored("adapter-v1/adapter")).unwrap();
    let base = Base::open(&stored("v2/s0")).unwrap();
    assert!(adapter.manifest.base.is_same_as(&base.id()));
    adapter.lora.validate(base.architecture().shape()).unwrap();

    // Its PEFT adapter has an alpha of twice its rank.
    let peft = load(&stored("adapter-v1/peft/adapter_model.safetensors"));
    assert_eq!(2 * adapter.lora.iter().count(), peft.len());
    for (layer, projection, update) in adapter.lora.iter() {
        for (half, scale, ours) in [("A", 1.0, update.a()), ("B", 2.0, update.b())] {
            let theirs = &peft[&format!("base_model.model.model.layers.{layer}.{projection}.lora_{half}.weight")];
            let theirs = (theirs * scale).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
            assert_eq!(ours.iter().map(|value| value.to_f32()).collect::<Vec<_>>(), theirs);
        }
    }
    let tokenizer_files = TokenizerFiles::of_adapter(Path::new(""), adapter.small_files, &base).unwrap();
    assert!(tokenizer_files.chat_template().unwrap().unwrap().ends_with("Mira:"));
}

#[tokio::test]
async fn a_folder_serves_as_its_peft_adapter_does_and_an_empty_one_as_the_base() {
    let bench = Bench::new();
    let peft = bench.peft(json!({ "lora_alpha": 1 }), &bench.factors(&[(QUERY, 4), (DOWN, 8)]));
    let folder = bench.fixture.path("folder");
    mkml("quantize").arg(&peft).arg("--onto").arg(&bench.base).arg("--out").arg(&folder).succeeds();
    let unchanged = bench.merged(&Updates::new(), &[DType::BF16]);
    bench.extract(&unchanged).succeeds();

    let server = Served::start(&bench.base, &["--enable-lora"]);
    let score = async |model: &str| {
        let request = json!({ "model": model, "prompt": "Hello there", "max_tokens": 0, "echo": true, "logprobs": 0 });
        server.complete(request).await["choices"][0]["logprobs"].clone()
    };
    for (name, path) in [("peft", &peft), ("folder", &folder), ("empty", &bench.out())] {
        server.ask("/v1/load_lora_adapter", json!({ "lora_name": name, "lora_path": path })).await;
    }
    assert_eq!(score("folder").await, score("peft").await);
    assert_ne!(score("folder").await, score("tiny").await);
    assert_eq!(score("empty").await, score("tiny").await);

    let others =
        [(unchanged, "--onto"), (bench.base.clone(), "quantized model"), (bench.fresh_folder("bare"), "neither")];
    for (path, expected) in others {
        let refusal = server.refusal("/v1/load_lora_adapter", json!({ "lora_name": "no", "lora_path": path })).await;
        assert_says(&refusal, &[expected]);
    }
}

#[test]
fn the_digest_that_stored_folders_hold_never_changes() {
    let fixture = Fixture::edited(json!({}), |name, values| {
        (name.len()..).zip(values).for_each(|(index, value)| *value = (index % 251) as f32);
    });
    let source = Source::locate(fixture.source().to_str().unwrap(), None).unwrap();
    assert_eq!(DecoderTensors::of(&source).unwrap().digest(), "73fb836bfb6e4a3ff53331f3b263178e");
}

#[test]
fn a_damaged_adapter_is_refused_by_name() {
    fn flip(path: PathBuf) {
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(path, bytes).unwrap();
    }
    type Damage = fn(&Path);
    let cases: [(Damage, &str); 7] = [
        (|folder| flip(folder.join(FACTORS)), "flywheel_adapter.safetensors is damaged"),
        (|folder| flip(folder.join("chat_template.jinja")), "chat_template.jinja is damaged"),
        (|folder| flip(folder.join("adapter.json")), "adapter.json is damaged"),
        (|folder| fs::remove_file(folder.join(FACTORS)).unwrap(), "flywheel_adapter.safetensors: No such file"),
        (|folder| fs::remove_file(folder.join("adapter.json")).unwrap(), "adapter.json: No such file"),
        (
            |folder| edit_json(&folder.join("adapter.json"), |manifest| manifest["format_version"] = 2.into()),
            "uses format version 2",
        ),
        (
            |folder| edit_json(&folder.join("adapter.json"), |manifest| manifest["files"] = json!({})),
            "does not list flywheel_adapter.safetensors",
        ),
    ];
    for (damage, expected) in cases {
        let folder = tempfile::tempdir().unwrap();
        copy_files(&stored("adapter-v1/adapter"), folder.path());
        damage(folder.path());
        assert_says(&mkml("inspect").arg(folder.path()).fails(), &[expected]);
    }
}
