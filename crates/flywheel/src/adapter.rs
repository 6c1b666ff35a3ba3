//! An adapter folder: a fine-tune's factors and small files, and the base that they belong to.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use bytemuck::{cast_slice, pod_collect_to_vec};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::adapter_manifest::AdapterManifest;
use crate::manifest::{file_checksum, verify_file};
use crate::{BaseId, Error, Lora, LowRank, Origin, Projection, Result, Staging};

/// All that an adapter folder holds, verified and in memory.
pub struct AdapterFolder {
    pub manifest: AdapterManifest,
    pub lora: Lora,
    /// The config, generation settings and chat template, by the files' names.
    pub small_files: BTreeMap<String, String>,
    pub size_bytes: usize,
}

impl AdapterFolder {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::parse(AdapterManifest::read(folder)?, folder, |name| {
            let path = folder.join(name);
            fs::read(&path).map_err(Error::io("read", &path))
        })
    }

    /// `read` gives each of the manifest's files, once. `place` is for errors.
    pub fn parse(
        manifest: AdapterManifest,
        place: &Path,
        mut read: impl FnMut(&str) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        let mut lora = Lora::default();
        let mut small_files = BTreeMap::new();
        let mut size_bytes = 0;
        for (name, checksum) in &manifest.files {
            let path = place.join(name);
            let content = read(name)?;
            verify_file(&content, checksum, &path)?;
            size_bytes += content.len();
            if name == AdapterManifest::FACTORS_FILE {
                lora = decode(&content).map_err(|problem| Error::damaged(&path, problem))?;
            } else {
                small_files.insert(name.clone(), String::from_utf8(content).map_err(|e| Error::damaged(&path, e))?);
            }
        }
        Ok(Self { manifest, lora, small_files, size_bytes })
    }

    /// `staging` is from [`Staging::claim_for_adapter`].
    pub fn write<'a>(
        staging: Staging,
        source: Origin,
        base: BaseId,
        lora: &Lora,
        small_files: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<()> {
        let factors = encode(lora);
        let mut contents: Vec<_> = small_files.map(|(name, text)| (name, text.as_bytes())).collect();
        contents.push((AdapterManifest::FACTORS_FILE, &factors));
        staging.check_room(contents.iter().map(|(_, content)| content.len() as u64).sum())?;

        let mut files = BTreeMap::new();
        for (name, content) in contents {
            staging.write_file(name, content)?;
            files.insert(name.into(), file_checksum(content));
        }
        let manifest = AdapterManifest { format_version: AdapterManifest::VERSION, source, base, files };
        let manifest = serde_json::to_vec_pretty(&manifest).expect("a manifest is plain data");
        staging.write_file(AdapterManifest::FILE, &manifest)?;
        staging.publish()
    }
}

fn encode(lora: &Lora) -> Vec<u8> {
    let mut tensors = Vec::new();
    for (layer, projection, update) in lora.iter() {
        let rank = update.rank();
        let a = TensorView::new(Dtype::BF16, vec![rank, update.a().len() / rank], cast_slice(update.a()));
        let b = TensorView::new(Dtype::BF16, vec![update.b().len() / rank, rank], cast_slice(update.b()));
        tensors.push((format!("layers.{layer}.{projection}.a"), a.expect("A has whole rows")));
        tensors.push((format!("layers.{layer}.{projection}.b"), b.expect("B has whole rows")));
    }
    safetensors::serialize(tensors, None).expect("the tensors' sizes are right")
}

fn decode(content: &[u8]) -> std::result::Result<Lora, String> {
    let tensors = SafeTensors::deserialize(content).map_err(|e| format!("it is not safetensors ({e})"))?;
    let mut lora = Lora::default();
    for (name, a) in tensors.iter() {
        let Some(module) = name.strip_suffix(".a") else { continue };
        let (layer, projection) = Projection::locate(module).ok_or_else(|| format!("{module} is no projection"))?;
        let b = tensors.tensor(&format!("{module}.b")).map_err(|_| format!("{module} has no B"))?;
        let is_bf16 = a.dtype() == Dtype::BF16 && b.dtype() == Dtype::BF16;
        let rank = match (a.shape(), b.shape()) {
            (&[rank, _], &[_, inner]) if rank == inner && rank > 0 && is_bf16 => rank,
            _ => return Err(format!("the factors of {module} are not bf16 matrices of one rank")),
        };
        lora.insert(layer, projection, LowRank::new(rank, pod_collect_to_vec(a.data()), pod_collect_to_vec(b.data())));
    }
    if tensors.len() != 2 * lora.iter().count() {
        return Err("it has tensors that are not half of a pair".into());
    }
    Ok(lora)
}
