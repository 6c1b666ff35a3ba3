//! The room that a base's servers keep for fine-tunes.

use mkml_store::Store;

use crate::record::LoraCapacity;
use crate::{Record, Result, Target, cannot, fail};

impl LoraCapacity {
    /// Asks a base for room. The variable never reaches a server, where it would open the routes that load fine-tunes.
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
