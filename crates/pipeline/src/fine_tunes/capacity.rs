//! The room that a base's servers keep for fine-tunes.

use std::fmt;

use clap::builder::BoolishValueParser;
use mkml_flywheel::Manifest;
use mkml_store::Store;
use serde::{Deserialize, Serialize};

use crate::{Record, Registry, Result, Target, cannot, fail};

/// For [`Target::with_loras`].
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Fine-tunes")]
pub struct LoraOptions {
    /// Let fine-tunes be submitted --onto this one. Later runs remember it
    #[arg(long, env = "MKML_ENABLE_LORA", value_parser = BoolishValueParser::new())]
    enable_lora: bool,
    /// The same, with room on the device for this many at once. 0 takes none any longer [default: 8]
    #[arg(long, env = "MKML_MAX_LORAS", value_name = "N")]
    max_loras: Option<u16>,
    /// The highest rank that a fine-tune may have [default: 64, or with --onto the base's]
    #[arg(long, env = "MKML_MAX_LORA_RANK", value_name = "RANK", value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) max_lora_rank: Option<u16>,
}

impl LoraOptions {
    pub(super) fn asks_for_room(&self) -> bool {
        self.enable_lora || self.max_loras.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Capacity {
    pub max_loras: u16,
    pub max_lora_rank: u16,
}

impl Capacity {
    /// It asks for room here. It never reaches a server, where it would open the routes that load fine-tunes.
    pub const VARIABLE: &str = "MKML_ENABLE_LORA";
    const DEFAULT: Self = Self { max_loras: 8, max_lora_rank: 64 };

    /// What the flags ask for. Where they say nothing the record does, so that a restart loses no fine-tune.
    pub fn of(record: &Record, target: &Target) -> Result<Option<Self>> {
        // `--env` says the same to a server, so it counts as asking.
        let variables = target.variables()?;
        let variable = |name: &str| {
            let number = variables.get(name).map(|value| value.parse::<u16>());
            number.transpose().map_err(cannot(format!("read {name}")))
        };
        let max_loras = target.loras.max_loras.or(variable("MKML_MAX_LORAS")?);
        let max_lora_rank = target.loras.max_lora_rank.or(variable("MKML_MAX_LORA_RANK")?);
        let is_on = |value: &String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
        let is_enabled = target.loras.enable_lora || variables.get(Self::VARIABLE).is_some_and(is_on);
        if max_loras == Some(0) {
            return Ok(None);
        }
        if max_loras.is_none() && !is_enabled && record.capacity.is_none() {
            if max_lora_rank.is_some() {
                return fail("--max-lora-rank needs --enable-lora, --max-loras or --onto");
            }
            return Ok(None);
        }
        let earlier = record.capacity.unwrap_or(Self::DEFAULT);
        Ok(Some(Self {
            max_loras: max_loras.unwrap_or(earlier.max_loras),
            max_lora_rank: max_lora_rank.unwrap_or(earlier.max_lora_rank),
        }))
    }

    /// For `mkml serve`.
    pub fn flags(self, lora_store: &Store) -> Vec<String> {
        vec![
            format!("--lora-store={lora_store}"),
            format!("--max-loras={}", self.max_loras),
            format!("--max-lora-rank={}", self.max_lora_rank),
        ]
    }
}

impl Record {
    /// Refuses a capacity that may not hold the fine-tunes that it has.
    pub(crate) fn set_capacity(&mut self, capacity: Option<Capacity>) -> Result<()> {
        let rank = |capacity: Option<Capacity>| capacity.map_or(0, |capacity| capacity.max_lora_rank);
        if rank(capacity) < rank(self.capacity) {
            let change = if capacity.is_some() { "lower --max-lora-rank" } else { "set --max-loras to 0" };
            self.check_has_no_fine_tunes().map_err(cannot(change))?;
        }
        self.capacity = capacity;
        Ok(())
    }
}

impl Registry {
    /// A server would say so too, but only once it had replaced one that works.
    pub(crate) async fn check_takes_adapters(&self, record: &Record) -> Result<()> {
        Ok(self.manifest(record).await?.iter().try_for_each(Manifest::check_takes_adapters)?)
    }
}

impl fmt::Display for Capacity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "fine-tunes up to rank {}, with {} on the device at once", self.max_lora_rank, self.max_loras)
    }
}
