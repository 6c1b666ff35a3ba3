//! A card that is fit to use, with the compiler and the kernels that its devices share.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, fs};

use mkml_model::{Cache, Error, Result};
use parking_lot::Mutex;
use rayon::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::driver::{Card, Kernel, with_wait_limit};
use crate::nvrtc::{self, Nvrtc, Output};
use crate::optimization::Optimizations;
use crate::tiling::Tiling;
use crate::trials::Trials;
use crate::variant::Variant;
use crate::{Dropped, LostContext, Optimization};

/// cp.async and the int8 mma shape came with Ampere.
const OLDEST_ARCHITECTURE: u32 = 80;
const OLDEST_DRIVER: i32 = 12_000;
/// Kernels can overlap from Hopper, and within a graph from CUDA 12.3.
const OVERLAP_ARCHITECTURE: u32 = 90;
const OVERLAP_DRIVER: i32 = 12_030;
const WGMMA_NVRTC: (i32, i32) = (12, 4);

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
    cache: Cache,
    /// Whether tilings are timed, or picked by rule.
    pub(crate) autotunes: bool,
    /// The optimizations that suit the card, and that the user has not switched off.
    offered: Optimizations,
    pub(crate) trials: Trials,
    /// What tuning chose, by its name in the cache: what was adopted, and what is in use.
    choices: Mutex<BTreeMap<String, Value>>,
    nvrtc: Nvrtc,
    kernels: Mutex<HashMap<Variant, Arc<Kernel>>>,
    /// Set once the driver has refused a cubin, and taken its PTX.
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
        if nvrtc.release.0 > version / 1000 {
            return Err(present(format!(
                "NVRTC {} makes code for a newer driver than this one, which supports CUDA {}.{}. NVRTC 13 needs \
                 driver 580. Upgrade the driver, or `pip install nvidia-cuda-nvrtc-cu12` and set MKML_NVRTC to its \
                 libnvrtc.so.12",
                nvrtc.version,
                version / 1000,
                version % 1000 / 10
            )));
        }
        let headers = mkml_kernels::INCLUDES;
        let salt =
            format!("{name} {architecture} {multiprocessors} {} {:?} {headers:?}", nvrtc.version, nvrtc::OPTIONS);
        // The kernel module's version is finer than the CUDA version that the driver reports.
        let module = fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
        let trials_salt =
            format!("{salt} {version} {module} {} {:?}", env!("CARGO_PKG_VERSION"), mkml_kernels::DECODER);
        Ok(Self {
            offered: suitable_optimizations(&card, version, &nvrtc),
            card,
            trials: Trials::new(Cache::new(cache_folder.clone(), trials_salt)),
            cache: Cache::new(cache_folder, salt),
            autotunes,
            choices: Mutex::default(),
            nvrtc,
            kernels: Mutex::default(),
            cubin_refusal: OnceLock::new(),
        })
    }

    #[must_use]
    pub fn without(self, optimizations: &[Optimization]) -> Self {
        Self { offered: optimizations.iter().copied().fold(self.offered, Optimizations::without), ..self }
    }

    /// Repeats `attempt` for as long as it fails by an optimization, which is dropped each time. A kernel that takes
    /// longer than `timeout` has hung.
    pub fn falling_back<T, E: From<LostContext>>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        loop {
            let outcome = with_wait_limit(timeout, &mut attempt);
            if outcome.is_ok() || !self.trials.can_go_on() {
                return outcome;
            }
            if self.card.context.is_lost() {
                return Err(self.trials.lost_context().into());
            }
        }
    }

    pub fn dropped(&self) -> Vec<Dropped> {
        self.trials.dropped()
    }

    /// The names of the optimizations that suit the card, and are neither switched off nor dropped.
    pub fn optimization_names(&self) -> Vec<&'static str> {
        self.allowed().iter().map(Optimization::name).collect()
    }

    pub(crate) fn allowed(&self) -> Optimizations {
        let dropped = self.trials.dropped().into_iter().map(|dropped| dropped.optimization);
        let allowed = dropped.fold(self.offered, Optimizations::without);
        if allowed.contains(Optimization::Wgmma) { allowed } else { allowed.without(Optimization::EvictFirst) }
    }

    /// The baseline's tilings, and then those of these optimizations.
    pub(crate) fn tilings(&self, optimizations: Optimizations) -> Vec<Tiling> {
        let mut tilings = Tiling::all(self.card.architecture, self.card.shared_bytes);
        tilings.retain(|tiling| tiling.is_within(optimizations));
        tilings
    }

    pub fn free_and_total_bytes(&self) -> Result<(usize, usize)> {
        self.card.context.free_and_total_bytes()
    }

    /// Takes what [`tilings_json`](Self::tilings_json) gave elsewhere. What does not suit this card is only passed on.
    pub fn adopt_tilings(&self, json: &[u8]) {
        self.choices.lock().extend(serde_json::from_slice::<BTreeMap<_, _>>(json).unwrap_or_default());
    }

    pub fn tilings_json(&self) -> Vec<u8> {
        serde_json::to_vec(&*self.choices.lock()).expect("plain data")
    }

    /// What was chosen for `key` before, here or where the weights were made, or else what `choose` gives.
    pub(crate) fn remembered<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        is_valid: impl Fn(&T) -> bool,
        choose: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let name = self.cache.name(key);
        // These come from a file of the user's.
        let adopted = self.choices.lock().get(&name).and_then(|choice| T::deserialize(choice).ok());
        if let Some(choice) = adopted.filter(is_valid) {
            return Ok(choice);
        }
        let json =
            self.cache.get_or_make("tilings", key, || Ok(serde_json::to_vec(&choose()?).expect("plain data")))?;
        let choice =
            serde_json::from_slice(&json).map_err(|error| Error::Device(format!("cached tilings: {error}")))?;
        self.choices.lock().insert(name, serde_json::json!(choice));
        Ok(choice)
    }

    /// Compiles on every core, so that [`kernel`](Self::kernel) finds these ready.
    pub(crate) fn prepare(&self, variants: &[Variant]) -> Result<()> {
        variants.par_iter().with_max_len(1).try_for_each(|variant| self.kernel(variant).map(drop))
    }

    /// As [`prepare`](Self::prepare), for a `variant` of each tiling. A tiling that cannot be built has failed a trial.
    pub(crate) fn prepare_tilings(&self, tilings: &[Tiling], variant: fn(Tiling) -> Variant) -> Result<()> {
        let build = |&tiling: &Tiling| (tiling, self.kernel(&variant(tiling)));
        let built: Vec<_> = tilings.par_iter().with_max_len(1).map(build).collect();
        built.into_iter().try_for_each(|(tiling, kernel)| {
            self.trials.run(tiling.needs(), format_args!("building {tiling}"), || kernel.map(drop))
        })
    }

    pub(crate) fn has_built(&self, variant: &Variant) -> bool {
        self.kernels.lock().contains_key(variant)
    }

    pub(crate) fn kernel(&self, variant: &Variant) -> Result<Arc<Kernel>> {
        if let Some(kernel) = self.kernels.lock().get(variant) {
            return Ok(kernel.clone());
        }
        let mut kernel = self.load(variant)?;
        if variant.overlaps {
            kernel.allow_overlap();
        }
        Ok(self.kernels.lock().entry(variant.clone()).or_insert(kernel.into()).clone())
    }

    /// A cubin is tried first, because a driver that is older than NVRTC rejects its PTX.
    fn load(&self, variant: &Variant) -> Result<Kernel> {
        let Variant { source, threads, shared_bytes, .. } = *variant;
        let architecture = self.nvrtc.architecture_for(self.card.architecture);
        let load_as = |output, kind| -> Result<Result<Kernel>> {
            let compile = || self.nvrtc.compile(variant, architecture, output);
            let image = self.cache.get_or_make(kind, &format!("{variant} {}", source.text), compile)?;
            Ok(Kernel::load(self.card.context, &image, variant.name(), threads as u32, shared_bytes as u32))
        };
        let refusal = match self.cubin_refusal.get() {
            Some(refusal) => refusal.clone(),
            None => match load_as(Output::Cubin, "cubin")? {
                Ok(kernel) => return Ok(kernel),
                Err(error) => error.to_string(),
            },
        };
        let loaded = load_as(Output::Ptx, "ptx")?;
        let kernel = loaded.map_err(|error| {
            Error::Device(format!(
                "the driver refuses {variant} as a cubin ({refusal}) and as PTX ({error}). \
                 Match the driver and NVRTC, which is {}",
                self.nvrtc.version
            ))
        })?;
        self.cubin_refusal.get_or_init(|| refusal);
        Ok(kernel)
    }
}

fn suitable_optimizations(card: &Card, driver_version: i32, nvrtc: &Nvrtc) -> Optimizations {
    let tilings = Tiling::all(card.architecture, card.shared_bytes);
    let has_tilings = |optimization| tilings.iter().any(|tiling| tiling.needs().contains(optimization));
    let suits = |optimization: &Optimization| match optimization {
        Optimization::Wgmma if has_tilings(Optimization::Wgmma) && nvrtc.release < WGMMA_NVRTC => {
            tracing::warn!("doing without wgmma, which needs NVRTC 12.4. This is {}", nvrtc.version);
            false
        }
        Optimization::Wgmma | Optimization::DeepStages => has_tilings(*optimization),
        Optimization::KernelOverlap => {
            nvrtc.architecture_for(card.architecture) >= OVERLAP_ARCHITECTURE && driver_version >= OVERLAP_DRIVER
        }
        Optimization::EvictFirst | Optimization::Prefetch | Optimization::RunAhead => true,
    };
    Optimization::ALL.iter().copied().filter(suits).collect()
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Card { name, architecture, multiprocessors, .. } = &self.card;
        write!(f, "{name}, sm_{architecture}, {multiprocessors} SMs, NVRTC {}", self.nvrtc.version)
    }
}
