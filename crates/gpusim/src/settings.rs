//! Which card to be, and how to misbehave.

use std::env;
use std::path::PathBuf;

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

    pub(crate) fn from_environment() -> Result<Self> {
        let profiles = [Profile::A100, Profile::L40S, Profile::H100, Profile::T4];
        let named = |name: &str| profiles.into_iter().find(|profile| profile.name.eq_ignore_ascii_case(name));
        let mut profile = variable("GPUSIM_DEVICE", "a100, l40s, h100 or t4", named)?.unwrap_or(Profile::A100);
        if let Some(bytes) = variable("GPUSIM_MEMORY", "a number of bytes", |text| text.parse().ok())? {
            profile.memory_bytes = bytes;
        }
        let failure = |text: &str| match text.split_once(':')? {
            ("allocation", count) => count.parse().ok().map(Failure::Allocation),
            ("launch", count) => count.parse().ok().map(Failure::Launch),
            ("replay", count) => count.parse().ok().map(Failure::Replay),
            _ => None,
        };
        Ok(Self {
            profile,
            seed: variable("GPUSIM_SEED", "a number", |text| text.parse().ok())?,
            counters: variable("GPUSIM_COUNTERS", "a path", |text| Some(text.into()))?,
            failure: variable("GPUSIM_FAIL", "allocation:N, launch:N or replay:N", failure)?,
        })
    }
}

fn variable<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let invalid = |text: &str| Code::InvalidValue.because(format!("{name} is {text:?}, and must be {expected}"));
    env::var(name).ok().map(|text| parse(&text).ok_or_else(|| invalid(&text))).transpose()
}
