use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use tempfile::tempdir;

use crate::layout::{self, Header};
use crate::*;

fn shape() -> Shape {
    Shape {
        layers: 2,
        hidden: 64,
        intermediate: 128,
        heads: 2,
        kv_heads: 1,
        head_dim: 64,
        vocabulary: 70,
        max_positions: 128,
        norm_epsilon: 1e-5,
        activation: Activation::Swiglu,
        tied_head: false,
    }
}

fn matrix(id: MatrixId) -> Matrix<'static> {
    let (rows, columns) = (shape().rows(id.role()), shape().columns(id.role()));
    let narrow = if id.role() == Role::Head { 0 } else { 64 };
    let mut rng = fastrand::Rng::with_seed((rows * columns) as u64);
    let mut bytes = |count: usize| (0..count).map(|_| rng.u8(..)).collect();
    Matrix {
        gains: vec![0.5; columns].into(),
        lookup_gains: vec![2.0; if id.is_table(&shape()) { columns } else { 0 }].into(),
        scales: (0..rows).map(|row| row as f32).collect(),
        nibbles: bytes(narrow * columns / 2),
        headers: bytes(narrow * columns / 32),
        bytes: bytes((rows - narrow) * columns),
        ..Matrix::default()
    }
}

fn layer() -> Layer {
    Layer { rope: Some(Rotary::Default { theta: 1e4 }), ..Layer::default() }
}

fn filled(folder: &Path, replace: bool, recipe: &str) -> Result<Writer> {
    let origin = Origin { name: "owner/model".into(), commit: Some("abc123".into()), recipe: recipe.into() };
    let staging = Staging::claim(folder, replace)?;
    staging.check_room(0)?;
    let mut writer =
        Writer::new(staging, &Architecture::uniform(shape(), layer()), Profile::Q4, origin, "d".into(), 50_000);
    writer.add_file("config.json", b"{}")?;
    MatrixId::all(&shape()).try_for_each(|id| writer.add_matrix(id, &matrix(id)))?;
    Ok(writer)
}

fn first_error(folder: &Path) -> String {
    let read = |flywheel: Flywheel| MatrixId::all(&shape()).try_for_each(|id| flywheel.matrix(id).map(drop));
    Flywheel::open(folder).and_then(read).unwrap_err().to_string()
}

#[test]
fn matrices_come_back_from_shards_that_are_valid_safetensors() {
    let folder = tempdir().unwrap();
    filled(folder.path(), false, "a").unwrap().finish().unwrap();
    let flywheel = Flywheel::open(folder.path()).unwrap();
    for id in MatrixId::all(&shape()) {
        assert_eq!(flywheel.matrix(id).unwrap(), matrix(id));
    }
    assert!(flywheel.manifest().shards > 1);
    for shard in 0..flywheel.manifest().shards {
        let bytes = fs::read(folder.path().join(format!("flywheel_model.{shard}.safetensors"))).unwrap();
        assert!(bytes.len() <= 50_000);
        assert!(!SafeTensors::deserialize(&bytes).unwrap().is_empty());
        assert_eq!(
            SafeTensors::read_metadata(&bytes).unwrap().1.metadata().as_ref().unwrap()["source_commit"],
            "abc123"
        );
    }
}

/// The second layer has every option.
fn described() -> Architecture {
    let mut layers = vec![layer(); 2];
    layers[1].window = Some(9);
    layers[1].rope = None;
    layers[1].query_scale = Some(QueryScale::new(0.1, 64));
    layers[1].qk_norm = true;
    layers[1].biases = vec![Role::Qkv];
    Architecture::new(shape(), layers).unwrap()
}

fn described_matrix(id: MatrixId) -> Matrix<'static> {
    let mut matrix = matrix(id);
    if id == MatrixId::Layer(1, Role::Qkv) {
        matrix.biases = vec![0.25; matrix.rows()].into();
        matrix.input_norm = vec![3.0; 64].into();
        matrix.qk_norm = Some(QkNorm { query: vec![1.5; 64], key: vec![2.5; 64] });
    }
    if id == MatrixId::Head {
        matrix.second_pass = Some(second_pass(&matrix));
    }
    matrix
}

fn second_pass(first: &Matrix) -> SecondPass<'static> {
    SecondPass { scales: vec![0.5; first.rows()].into(), bytes: vec![7; first.rows() * first.columns()].into() }
}

fn write_described(folder: &Path, edit: impl Fn(&mut Matrix)) {
    let origin = Origin { name: "model".into(), commit: None, recipe: "a".into() };
    let staging = Staging::claim(folder, true).unwrap();
    staging.check_room(0).unwrap();
    let mut writer = Writer::new(staging, &described(), Profile::Q4, origin, "d".into(), u64::MAX);
    for id in MatrixId::all(&shape()) {
        let mut matrix = described_matrix(id);
        edit(&mut matrix);
        writer.add_matrix(id, &matrix).unwrap();
    }
    writer.finish().unwrap();
}

#[test]
fn layers_biases_and_norms_come_back() {
    let folder = tempdir().unwrap();
    write_described(folder.path(), |_| {});
    let flywheel = Flywheel::open(folder.path()).unwrap();
    assert_eq!(*flywheel.architecture(), described());
    for id in MatrixId::all(&shape()) {
        assert_eq!(flywheel.matrix(id).unwrap(), described_matrix(id));
    }
    assert_eq!(described().parameters(), shape().parameters() + 256 + 2 * 64);
}

#[test]
fn a_matrix_that_lacks_what_its_layer_describes_is_refused() {
    let edits: [fn(&mut Matrix); 3] = [
        |matrix| matrix.biases = Vec::new().into(),
        |matrix| matrix.qk_norm = None,
        |matrix| matrix.qk_norm.iter_mut().for_each(|norm| norm.key.truncate(32)),
    ];
    for edit in edits {
        let folder = tempdir().unwrap();
        write_described(folder.path(), edit);
        let error = Flywheel::open(folder.path()).unwrap().verify().unwrap_err().to_string();
        assert!(error.contains("layers.1.qkv is not a whole"), "{error}");
    }
}

#[test]
fn a_second_pass_of_another_size_or_after_an_activation_is_refused() {
    let edits: [fn(&mut Matrix); 2] = [
        |matrix| matrix.second_pass = Some(second_pass(&self::matrix(MatrixId::Layer(0, Role::GateUp)))),
        |matrix| matrix.second_pass = Some(second_pass(matrix)),
    ];
    for (edit, id) in edits.into_iter().zip([MatrixId::Head, MatrixId::Layer(0, Role::GateUp)]) {
        let folder = tempdir().unwrap();
        write_described(folder.path(), edit);
        let error = Flywheel::open(folder.path()).unwrap().matrix(id).unwrap_err().to_string();
        assert!(error.contains(&format!("{id} is not a whole")), "{error}");
    }
}

#[test]
fn a_manifest_whose_layers_were_changed_or_dropped_is_refused() {
    type Edit = fn(&mut serde_json::Value);
    let cases: [(Edit, &str); 4] = [
        (|manifest| manifest["layers"][1]["window"] = 10.into(), "its layers differ"),
        (|manifest| manifest["layers"][1]["soft_cap"] = 50.into(), "unknown field `soft_cap`"),
        (|manifest| _ = manifest.as_object_mut().unwrap().remove("layers"), "0 are described"),
        (
            |manifest| {
                manifest.as_object_mut().unwrap().remove("layers");
                manifest["format_version"] = 1.into();
            },
            "its layers differ",
        ),
    ];
    for (edit, expected) in cases {
        let folder = tempdir().unwrap();
        write_described(folder.path(), |_| {});
        let path = folder.path().join(Manifest::FILE);
        let mut manifest = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        edit(&mut manifest);
        fs::write(&path, manifest.to_string()).unwrap();
        let error = Flywheel::open(folder.path()).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn damage_is_reported_by_file_and_matrix() {
    type Damage = fn(&mut Vec<u8>);
    let newer: Damage = |bytes| *bytes = br#"{"format_version": 9}"#.into();
    let cases: [(&str, Damage, &str); 4] = [
        ("flywheel_model.0.safetensors", |bytes| bytes[17_000] ^= 1, "checksum of embedding"),
        ("flywheel_model.1.safetensors", |bytes| bytes.truncate(bytes.len() - 1), "is damaged"),
        ("config.json", |bytes| bytes.push(b' '), "checksum"),
        ("flywheel.json", newer, "format version 9"),
    ];
    for (name, damage, expected) in cases {
        let folder = tempdir().unwrap();
        filled(folder.path(), false, "a").unwrap().finish().unwrap();
        let mut bytes = fs::read(folder.path().join(name)).unwrap();
        damage(&mut bytes);
        fs::write(folder.path().join(name), bytes).unwrap();
        let error = first_error(folder.path());
        assert!(error.contains(name) && error.contains(expected), "{error}");
    }
}

#[test]
fn an_unfinished_run_leaves_the_earlier_output_and_nothing_else() {
    let parent = tempdir().unwrap();
    let folder = parent.path().join("out");
    filled(&folder, false, "first").unwrap().finish().unwrap();
    drop(filled(&folder, true, "second").unwrap());
    assert_eq!(Manifest::read(&folder).unwrap().source.recipe, "first");
    filled(&folder, true, "third").unwrap().finish().unwrap();
    assert_eq!(Manifest::read(&folder).unwrap().source.recipe, "third");
    assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
}

#[test]
fn a_replacement_that_was_cut_between_its_renames_is_undone() {
    let parent = tempdir().unwrap();
    filled(&parent.path().join(".out.partial/old"), false, "first").unwrap().finish().unwrap();
    drop(Staging::claim(&parent.path().join("out"), false).unwrap());
    assert_eq!(Manifest::read(&parent.path().join("out")).unwrap().source.recipe, "first");
}

#[test]
fn only_an_earlier_output_is_replaced_and_only_on_request() {
    let folder = tempdir().unwrap();
    filled(folder.path(), false, "a").unwrap().finish().unwrap();
    assert!(filled(folder.path(), false, "b").err().unwrap().to_string().contains("--force"));
    fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    assert!(filled(folder.path(), true, "b").err().unwrap().to_string().contains("notes.txt"));
}

#[test]
fn a_folder_with_a_damaged_manifest_is_replaced_on_request_unless_it_holds_other_files() {
    let folder = tempdir().unwrap();
    let replace = |force| filled(folder.path(), force, "b").and_then(Writer::finish);
    filled(folder.path(), false, "a").unwrap().finish().unwrap();
    fs::write(folder.path().join(Manifest::FILE), "{\"format_version\": 1, \"prof").unwrap();
    assert!(replace(false).unwrap_err().to_string().contains("damaged. Pass --force"));

    let notes = folder.path().join("notes.txt");
    fs::write(&notes, "mine").unwrap();
    assert!(replace(true).unwrap_err().to_string().contains("notes.txt"));
    fs::remove_file(notes).unwrap();
    replace(true).unwrap();
    assert_eq!(Manifest::read(folder.path()).unwrap().source.recipe, "b");
}

#[test]
fn headers_follow_the_formula_and_exclude_overflow() {
    let header = Header::new(7, 30).unwrap();
    assert_eq!([header.weight(0), header.weight(15)], [-52, 53]);
    for (step, zero) in (0..20).flat_map(|step| (20..42).map(move |zero| (step, zero))) {
        let fits = step * zero / 4 <= 128 && 15 * step - step * zero / 4 <= 127;
        let in_range = (1..=16).contains(&step) && (23..=38).contains(&zero);
        assert_eq!(Header::new(step, zero).is_some(), fits && in_range, "{step} {zero}");
    }
}

#[test]
fn the_rotation_is_the_sylvester_matrix() {
    for column in 0..64 {
        let mut values = [0.0; 64];
        values[column] = 1.0;
        layout::hadamard(&mut values);
        let expected = std::array::from_fn(|row| if (row & column).count_ones() % 2 == 0 { 1.0 } else { -1.0 });
        assert_eq!(values, expected);
    }
}

#[test]
fn the_24b_shape_has_its_published_parameter_count() {
    assert_eq!(Architecture::mistral_small().parameters(), 23_572_403_200);
}
