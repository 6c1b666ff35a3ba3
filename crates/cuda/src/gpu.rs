//! A card that is fit to use, with the compiler and the kernels that its devices share.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use mkml_model::{Error, Result};
use rayon::prelude::*;
use serde_json::Value;

use crate::cache::Cache;
use crate::driver::{Card, Kernel};
use crate::nvrtc::{self, Nvrtc, Output};
use crate::variant::Variant;

/// cp.async and the int8 mma shape came with Ampere.
const OLDEST_ARCHITECTURE: u32 = 80;
const OLDEST_DRIVER: i32 = 12_000;
/// Kernels can overlap from Hopper, and within a graph from CUDA 12.3.
const OVERLAP_ARCHITECTURE: u32 = 90;
const OVERLAP_DRIVER: i32 = 12_030;

/// Why a GPU cannot be used, with the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Unusable {
    reason: String,
    /// Whether the machine seems to have one all the same.
    pub is_present: bool,
}

pub struct Gpu {
    pub(crate) card: Card,
    pub(crate) cache: Cache,
    /// Whether tilings are timed, or picked by rule.
    pub(crate) autotunes: bool,
    overlaps_kernels: bool,
    /// Plans by their name in the cache: those that were adopted, and those in use.
    tilings: Mutex<BTreeMap<String, Value>>,
    nvrtc: Nvrtc,
    kernels: Mutex<HashMap<Variant, Arc<Kernel>>>,
    /// Set once the driver has refused a cubin.
    cubin_refusal: OnceLock<String>,
}

impl Gpu {
    pub fn open(ordinal: usize, cache_folder: Option<PathBuf>, autotunes: bool) -> std::result::Result<Self, Unusable> {
        let absent = |reason: String| Unusable { reason, is_present: Path::new("/dev/nvidiactl").exists() };
        let present = |reason: String| Unusable { reason, is_present: true };
        let remedy =
            "Install NVIDIA's driver, 525 or later. A container also needs its GPU: --gpus all, or nvidia.com/gpu";
        let version = Card::driver_version().ok_or_else(|| absent(format!("libcuda.so.1 was not found. {remedy}")))?;
        let version =
            version.map_err(|error| absent(format!("{error}. Keep the toolkit's stubs folder off LD_LIBRARY_PATH")))?;
        if version < OLDEST_DRIVER {
            return Err(present(format!("the driver supports only CUDA {}. {remedy}", version / 1000)));
        }
        let count =
            Card::count().map_err(|error| absent(format!("{error}. Check nvidia-smi and CUDA_VISIBLE_DEVICES")))?;
        if ordinal >= count {
            let reason = format!("there is no cuda:{ordinal}. The driver sees {count} GPUs, numbered from 0");
            return Err(Unusable { reason, is_present: count > 0 });
        }
        let card = Card::open(ordinal).map_err(|error| present(format!("{error}. Check nvidia-smi")))?;
        let Card { name, architecture, multiprocessors, .. } = &card;
        if *architecture < OLDEST_ARCHITECTURE {
            return Err(present(format!(
                "the {name} is sm_{architecture}, and the kernels need sm_{OLDEST_ARCHITECTURE} or later. \
                 Use a card such as an A100 or L40S, or --device cpu"
            )));
        }
        let nvrtc = Nvrtc::find().map_err(|error| present(error.to_string()))?;
        let headers = mkml_kernels::HEADERS;
        let salt =
            format!("{name} {architecture} {multiprocessors} {} {:?} {headers:?}", nvrtc.version, nvrtc::OPTIONS);
        let cache = Cache::new(cache_folder, salt);
        let overlaps_kernels =
            nvrtc.architecture_for(*architecture) >= OVERLAP_ARCHITECTURE && version >= OVERLAP_DRIVER;
        let (tilings, kernels, cubin_refusal) = Default::default();
        Ok(Self { card, cache, autotunes, overlaps_kernels, tilings, nvrtc, kernels, cubin_refusal })
    }

    pub fn free_and_total_bytes(&self) -> Result<(usize, usize)> {
        self.card.context.free_and_total_bytes()
    }

    /// Takes what [`tilings_json`](Self::tilings_json) gave elsewhere. What does not suit this card is only passed on.
    pub fn adopt_tilings(&self, json: &[u8]) {
        self.tilings().extend(serde_json::from_slice::<BTreeMap<_, _>>(json).unwrap_or_default());
    }

    pub fn tilings_json(&self) -> Vec<u8> {
        serde_json::to_vec(&*self.tilings()).expect("plain data")
    }

    pub(crate) fn tilings(&self) -> MutexGuard<'_, BTreeMap<String, Value>> {
        self.tilings.lock().expect("nothing panics while holding it")
    }

    /// Compiles on every core, so that [`kernel`](Self::kernel) finds these ready.
    pub(crate) fn prepare(&self, variants: &[Variant]) -> Result<()> {
        variants.par_iter().with_max_len(1).try_for_each(|variant| self.kernel(variant).map(drop))
    }

    pub(crate) fn kernel(&self, variant: &Variant) -> Result<Arc<Kernel>> {
        let kernels = || self.kernels.lock().expect("nothing panics while holding it");
        if let Some(kernel) = kernels().get(variant) {
            return Ok(kernel.clone());
        }
        let mut kernel = self.load(variant)?;
        if self.overlaps_kernels && variant.can_overlap() {
            kernel.allow_overlap();
        }
        Ok(kernels().entry(variant.clone()).or_insert(kernel.into()).clone())
    }

    /// A cubin is tried first, because a driver that is older than NVRTC rejects its PTX.
    fn load(&self, variant: &Variant) -> Result<Kernel> {
        let Variant { source, threads, shared_bytes, .. } = *variant;
        let architecture = self.nvrtc.architecture_for(self.card.architecture);
        let load_as = |output, kind| {
            let compile = || self.nvrtc.compile(variant, architecture, output);
            let image = self.cache.get_or_make(kind, &format!("{variant} {}", source.text), compile)?;
            Ok(Kernel::load(self.card.context, &image, variant.name(), threads as u32, shared_bytes as u32))
        };
        let refusal = match self.cubin_refusal.get() {
            Some(refusal) => refusal,
            None => match load_as(Output::Cubin, "cubin")? {
                Ok(kernel) => return Ok(kernel),
                Err(error) => self.cubin_refusal.get_or_init(|| error.to_string()),
            },
        };
        load_as(Output::Ptx, "ptx").and_then(|loaded: Result<_>| {
            loaded.map_err(|error| {
                Error::Device(format!(
                    "the driver refuses {variant} as a cubin ({refusal}) and as PTX ({error}). \
                     Upgrade the driver, or use an NVRTC older than {}",
                    self.nvrtc.version
                ))
            })
        })
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Card { name, architecture, multiprocessors, .. } = &self.card;
        write!(f, "{name}, sm_{architecture}, {multiprocessors} SMs, NVRTC {}", self.nvrtc.version)
    }
}
