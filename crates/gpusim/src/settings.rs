//! Which card to be, and how to misbehave.

use std::env;
use std::path::PathBuf;

use crate::injection::Injection;
use crate::{Code, Result};

/// A card's limits, from the CUDA programming guide's table of compute capabilities and NVIDIA's data sheets.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub name: &'static str,
    /// 80 for sm_80.
    pub architecture: u32,
    pub multiprocessors: u32,
    pub multiprocessor_threads: u32,
    /// What a block may opt in to. A multiprocessor has 1 KB more.
    pub block_shared_bytes: u32,
    pub memory_bytes: usize,
}

impl Profile {
    pub const A100: Self = Self::new("A100", 80, 108, 2048, 163, 80);
    pub const L40S: Self = Self::new("L40S", 89, 142, 1536, 99, 45);
    pub const H100: Self = Self::new("H100", 90, 132, 2048, 227, 80);
    /// Too old for mkml.
    pub const T4: Self = Self::new("T4", 75, 40, 1024, 64, 15);

    pub(crate) const BLOCK_THREADS: u32 = 1024;
    pub(crate) const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
    /// The longest distance between the rows of a two-dimensional copy.
    pub(crate) const MAX_PITCH: u32 = i32::MAX as u32;

    const fn new(name: &'static str, architecture: u32, count: u32, threads: u32, shared_kb: u32, gb: usize) -> Self {
        Self {
            name,
            architecture,
            multiprocessors: count,
            multiprocessor_threads: threads,
            block_shared_bytes: shared_kb << 10,
            memory_bytes: gb << 30,
        }
    }

    pub(crate) fn l2_bytes(&self) -> u32 {
        match self.architecture {
            ..80 => 4 << 20,
            80..89 => 40 << 20,
            89 => 96 << 20,
            _ => 50 << 20,
        }
    }

    pub(crate) fn multiprocessor_shared_bytes(&self) -> u32 {
        let reserved = if self.architecture >= 80 { 1024 } else { 0 };
        self.block_shared_bytes + reserved
    }
}

/// Each counts from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Allocation(u64),
    Launch(u64),
    /// The first launch of that graph replay.
    Replay(u64),
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub profile: Profile,
    /// Shuffles the order of blocks and warps.
    pub seed: Option<u64>,
    /// Gets a line of JSON for each launch.
    pub counters: Option<PathBuf>,
    pub failure: Option<Failure>,
}

impl Settings {
    pub fn new(profile: Profile) -> Self {
        Self { profile, seed: None, counters: None, failure: None }
    }
}

/// Failures that only the C entry points can express. A number names a graph replay, counting from 1.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mishap {
    Hang(u64),
    UnknownCode(u64),
}

/// What the variables ask for.
pub(crate) struct Environment {
    pub settings: Settings,
    pub cuda_version: i32,
    pub mishap: Option<Mishap>,
    pub injection: Option<Injection>,
}

impl Environment {
    pub const DEFAULT_CUDA_VERSION: i32 = 13_000;

    pub fn read() -> Result<Self> {
        let profiles = [Profile::A100, Profile::L40S, Profile::H100, Profile::T4];
        let named = |name: &str| profiles.into_iter().find(|profile| profile.name.eq_ignore_ascii_case(name));
        let mut profile = variable("GPUSIM_DEVICE", "a100, l40s, h100 or t4", named)?.unwrap_or(Profile::A100);
        if let Some(bytes) = variable("GPUSIM_MEMORY", "a number of bytes", |text| text.parse().ok())? {
            profile.memory_bytes = bytes;
        }
        let mut settings = Settings::new(profile);
        settings.seed = variable("GPUSIM_SEED", "a number", |text| text.parse().ok())?;
        settings.counters = variable("GPUSIM_COUNTERS", "a path", |text| Some(text.into()))?;
        let cuda_version = variable("GPUSIM_CUDA_VERSION", "a number such as 12080", |text| text.parse().ok())?;
        let cuda_version = cuda_version.unwrap_or(Self::DEFAULT_CUDA_VERSION);
        let mut environment = Self { settings, cuda_version, mishap: None, injection: None };
        variable("GPUSIM_FAIL", "allocation:N, launch:N, replay:N, hang:N, unknown:N or FAULT@CONDITIONS", |text| {
            environment.plan(text)
        })?;
        Ok(environment)
    }

    fn plan(&mut self, failure: &str) -> Option<()> {
        self.injection = Injection::parse(if failure == "wgmma" { "wrong@wgmma" } else { failure });
        if self.injection.is_some() {
            return Some(());
        }
        let (kind, count) = failure.split_once(':')?;
        let count = count.parse().ok()?;
        match kind {
            "allocation" => self.settings.failure = Some(Failure::Allocation(count)),
            "launch" => self.settings.failure = Some(Failure::Launch(count)),
            "replay" => self.settings.failure = Some(Failure::Replay(count)),
            "hang" => self.mishap = Some(Mishap::Hang(count)),
            "unknown" => self.mishap = Some(Mishap::UnknownCode(count)),
            _ => return None,
        }
        Some(())
    }
}

fn variable<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
    let invalid = |text: &str| Code::InvalidValue.because(format!("{name} is {text:?}, and must be {expected}"));
    env::var(name).ok().map(|text| parse(&text).ok_or_else(|| invalid(&text))).transpose()
}
