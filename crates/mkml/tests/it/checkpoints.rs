//! Checkpoints as people really have them. Each must give the very weights that its plain form gives.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use crate::checkpoint::Fixture;
use crate::process::{Invocation, Served, mkml};

type Tensors = HashMap<String, Tensor>;

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn edit_tensors(fixture: &Fixture, edit: impl FnOnce(Tensors) -> Tensors) {
    let path = fixture.source().join("model.safetensors");
    candle_core::safetensors::save(&edit(candle_core::safetensors::load(&path, &Device::Cpu).unwrap()), path).unwrap();
}

fn edit_config(fixture: &Fixture, edit: impl FnOnce(Value) -> Value) {
    let path = fixture.source().join("config.json");
    fs::write(&path, edit(read_json(&path)).to_string()).unwrap();
}

fn checksums(flywheel: &Path) -> Value {
    read_json(&flywheel.join("flywheel.json"))["matrices"].clone()
}

fn quantize(fixture: &Fixture, source: &str) -> Invocation {
    mkml("quantize").arg(fixture.path(source)).arg("--force").arg("--out").arg(fixture.path("out"))
}

fn quantized(fixture: &Fixture, source: &str) -> Value {
    let text = fixture.path("short.txt");
    fs::write(&text, &mkml_quantizer::TEXT[..300]).unwrap();
    quantize(fixture, source).arg("--calibration").arg(text).succeeds();
    checksums(&fixture.path("out"))
}

#[test]
fn the_mistral_3_wrapper_is_unwrapped_under_either_naming() {
    let renames: [fn(&str) -> String; 2] =
        [|name| format!("language_model.{name}"), |name| name.replace("model.", "model.language_model.")];
    for rename in renames {
        let fixture = Fixture::new();
        let plain = quantized(&fixture, "tiny");
        edit_tensors(&fixture, |tensors| {
            let vision = ["model.vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight"];
            let vision = vision.map(|name| (name.into(), tensors["model.norm.weight"].clone()));
            tensors.into_iter().map(|(name, tensor)| (rename(&name), tensor)).chain(vision).collect()
        });
        edit_config(
            &fixture,
            |text| json!({ "architectures": ["Mistral3ForConditionalGeneration"], "text_config": text }),
        );
        assert_eq!(quantized(&fixture, "tiny"), plain);
    }
}

#[test]
fn files_saved_on_windows_read_as_clean_ones() {
    let fixture = Fixture::new();
    let plain = checksums(&fixture.quantized("q4"));
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| format!("\u{feff}{text}").into_bytes(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    let files = ["tiny/config.json", "tiny/tokenizer.json", "calibration.txt"].map(|name| fixture.path(name));
    let texts = files.each_ref().map(|path| (fs::read_to_string(path).unwrap() + "\n \n").replace('\n', "\r\n"));
    for encode in encodings {
        files.iter().zip(&texts).for_each(|(path, text)| fs::write(path, encode(text)).unwrap());
        quantize(&fixture, "tiny").arg("--calibration").arg(&files[2]).succeeds();
        assert_eq!(checksums(&fixture.path("out")), plain);
    }
    fs::write(&files[2], b"fine\ncaf\xe9").unwrap();
    assert!(quantize(&fixture, "tiny").arg("--calibration").arg(&files[2]).fails().contains("line 2 is not UTF-8"));
}

#[test]
fn an_adapter_is_merged_onto_its_base() {
    const MODULE: &str = "model.layers.1.mlp.down_proj";
    let (fixture, cpu) = (Fixture::new(), &Device::Cpu);
    // With rank 1 and powers of two, every way of merging rounds alike.
    let halves =
        |count: usize| Tensor::from_iter((0..count).map(|index| [0.25f32, -0.125, 0.5][index % 3]), cpu).unwrap();
    let (a, b) = (halves(192).unsqueeze(0).unwrap(), halves(128).unsqueeze(1).unwrap());
    let adapter = fixture.path("adapter");
    fs::create_dir(&adapter).unwrap();
    let tensors = [("A", &a), ("B", &b)]
        .map(|(half, tensor)| (format!("base_model.model.{MODULE}.lora_{half}.weight"), tensor.clone()));
    candle_core::safetensors::save(&tensors.into(), adapter.join("adapter_model.safetensors")).unwrap();
    let configure = |base: &Path, dora: bool| {
        let config = json!({ "base_model_name_or_path": base, "lora_alpha": 16, "alpha_pattern": { "down_proj": 2 }, "use_dora": dora });
        fs::write(adapter.join("adapter_config.json"), config.to_string()).unwrap();
    };

    configure(Path::new("/gone/base"), false);
    assert!(quantize(&fixture, "adapter").fails().contains("Name another with --base"));
    quantize(&fixture, "adapter").arg("--base").arg(fixture.source()).succeeds();
    configure(&fixture.source(), true);
    assert!(quantize(&fixture, "adapter").fails().contains("use_dora"));
    configure(&fixture.source(), false);
    let (plain, adapted) = (quantized(&fixture, "tiny"), quantized(&fixture, "adapter"));

    edit_tensors(&fixture, |mut tensors| {
        let weight = tensors.get_mut(&format!("{MODULE}.weight")).unwrap();
        *weight = (weight.to_dtype(DType::F32).unwrap() + (b.matmul(&a).unwrap() * 2.0).unwrap()).unwrap();
        tensors
    });
    assert!(adapted == quantized(&fixture, "tiny") && adapted != plain);
}

#[test]
fn fp8_weights_are_scaled_by_tensor_row_or_block() {
    const NAME: &str = "model.layers.0.mlp.up_proj.weight";
    for (suffix, counts, block) in
        [("_scale", [1, 1], [192, 128]), ("_scale", [192, 1], [1, 128]), ("_scale_inv", [2, 2], [128, 64])]
    {
        let fixture = Fixture::new();
        let scale = |row: usize, column: usize| 0.5f32.powi(1 + (row + 2 * column) as i32 % 3);
        let grid = |[rows, columns]: [usize; 2], [high, wide]: [usize; 2]| {
            let values = (0..rows * columns).map(|at| scale(at / columns / high, at % columns / wide));
            Tensor::from_iter(values, &Device::Cpu).unwrap().reshape((rows, columns)).unwrap()
        };
        let mut narrow = None;
        edit_tensors(&fixture, |mut tensors| {
            let stored = narrow.insert(tensors[NAME].to_dtype(DType::F8E4M3).unwrap());
            tensors.insert(NAME.into(), (stored.to_dtype(DType::F32).unwrap() * grid([192, 128], block)).unwrap());
            tensors
        });
        let expected = quantized(&fixture, "tiny");

        edit_config(&fixture, |mut config| {
            config["quantization_config"] = json!({ "quant_method": "fp8", "weight_block_size": [128, 64] });
            config
        });
        edit_tensors(&fixture, |tensors| tensors.into_iter().chain([(NAME.into(), narrow.unwrap())]).collect());
        assert!(quantize(&fixture, "tiny").fails().contains("up_proj.weight is fp8, and its scales are missing"));
        edit_tensors(&fixture, |tensors| {
            tensors.into_iter().chain([(format!("{NAME}{suffix}"), grid(counts, [1, 1]))]).collect()
        });
        assert_eq!(quantized(&fixture, "tiny"), expected);
    }
}

#[tokio::test]
async fn tekken_json_serves_alone_and_a_flag_settles_a_differing_pattern() {
    let fixture = Fixture::new();
    let digit =
        |index: u32| char::from(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"[index as usize]);
    let bytes = (0..256).map(|byte| format!("{}{}==", digit(byte >> 2), digit(byte << 4 & 63)));
    // These are "ab", "a1" and "zz", of which the last is beyond the vocabulary.
    let vocab: Vec<_> = bytes
        .chain(["YWI=", "YTE=", "eno="].map(String::from))
        .zip(0..)
        .map(|(text, rank)| json!({ "rank": rank, "token_bytes": text }))
        .collect();
    let write_tekken = |pattern: &str| {
        let config = json!({ "pattern": pattern, "default_vocab_size": 263, "default_num_special_tokens": 5 });
        fs::write(fixture.source().join("tekken.json"), json!({ "config": config, "vocab": vocab }).to_string())
            .unwrap();
    };
    let ids = async || {
        Served::start(&fixture.path("out"), &[]).ask("/tokenize", json!({ "prompt": "[INST]ab a1 zz" })).await["tokens"]
            .clone()
    };
    let (words, letters) = (json!([1, 3, 261, 37, 262, 37, 127, 127]), json!([1, 3, 261, 37, 102, 54, 37, 127, 127]));

    fs::remove_file(fixture.source().join("tokenizer.json")).unwrap();
    write_tekken(r"\w+|\s(?!\s)");
    quantized(&fixture, "tiny");
    assert_eq!(ids().await, words);

    fs::copy(fixture.path("out/tokenizer.json"), fixture.source().join("tokenizer.json")).unwrap();
    write_tekken(r"\p{L}+|.");
    assert!(quantize(&fixture, "tiny").succeeds().1.contains("--tokenizer-pattern"));
    assert_eq!(ids().await, words);
    quantize(&fixture, "tiny").args(["--tokenizer-pattern", "tekken.json"]).succeeds();
    assert_eq!(ids().await, letters);
}
