//! The flags that put fine-tunes on a base.

use std::collections::BTreeSet;
use std::num::NonZeroU16;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mkml_chat::Submission;
use mkml_core::LimitOptions;
use mkml_server::{Blend, FineTuneSpec};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Fine-tunes")]
pub struct LoraArgs {
    /// Fine-tunes of MODEL: an adapter folder, an s3:// prefix, or a PEFT repo or folder. Also as
    /// {"name": NAME, "path": SOURCE, "submission": FILE}
    #[arg(long, env = "MKML_LORA_MODULES", value_name = "NAME=SOURCE", num_args = 1.., value_parser = modules)]
    lora_modules: Vec<Modules>,
    /// Fine-tunes on the device at once. The others wait in host memory
    #[arg(long, env = "MKML_MAX_LORAS", value_name = "N", default_value_t = 8)]
    max_loras: u16,
    /// The highest rank of a fine-tune [default: 64]
    #[arg(long, env = "MKML_MAX_LORA_RANK", value_name = "RANK")]
    max_lora_rank: Option<NonZeroU16>,
    /// A name for which one of several models answers each turn, by weight. May be given several times
    #[arg(long = "blend", env = "MKML_BLEND", value_name = "NAME=MODEL:WEIGHT,…", value_delimiter = ';')]
    pub blends: Vec<Blend>,
    /// Whether fine-tunes may come once the server runs.
    #[arg(skip)]
    pub expects_more: bool,
    /// How many to load, if not all: the first, or each several times.
    #[arg(skip)]
    pub count: Option<usize>,
}

/// One value may list several, since a variable has only one.
#[derive(Clone)]
struct Modules(Vec<Module>);

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Module {
    name: String,
    path: String,
    /// A file, or its content.
    submission: Option<Value>,
    /// vLLM's. The adapter itself says what its base is.
    #[serde(rename = "base_model_name")]
    _base_model_name: Option<IgnoredAny>,
}

fn modules(text: &str) -> Result<Modules> {
    let text = text.trim();
    if text.starts_with('{') {
        return Ok(Modules(vec![serde_json::from_str(text)?]));
    }
    if text.starts_with('[') {
        return Ok(Modules(serde_json::from_str(text)?));
    }
    let mut modules = Vec::new();
    for pair in text.split(',').filter(|pair| !pair.is_empty()) {
        let (name, path) = pair.split_once('=').context("expected NAME=SOURCE, or a JSON object")?;
        modules.push(Module { name: name.trim().into(), path: path.into(), submission: None, _base_model_name: None });
    }
    Ok(Modules(modules))
}

impl Module {
    fn fine_tune(&self) -> Result<FineTuneSpec> {
        let submission = match &self.submission {
            Some(Value::String(file)) => Some(Submission::read(Path::new(file))?.1),
            content => content.clone(),
        };
        Ok(FineTuneSpec::new(self.name.clone(), self.path.clone(), submission.as_ref())?)
    }
}

impl LoraArgs {
    /// Reads their submissions, and no weights.
    pub fn fine_tunes(&self) -> Result<Vec<FineTuneSpec>> {
        let mut names = BTreeSet::new();
        let mut given = Vec::new();
        for module in self.lora_modules.iter().flat_map(|modules| &modules.0) {
            ensure!(names.insert(&module.name), "--lora-modules names {} twice", module.name);
            given.push(module.fine_tune().with_context(|| format!("--lora-modules {}", module.name))?);
        }
        let Some(count) = self.count else { return Ok(given) };
        ensure!(
            !given.is_empty(),
            "--fine-tunes needs --lora-modules NAME=SOURCE. With --random-weights, SOURCE may be random:RANK"
        );
        Ok(given.iter().cycle().zip(1..=count).map(|(fine_tune, number)| fine_tune.numbered(number)).collect())
    }

    pub fn expects_any(&self) -> bool {
        self.expects_more || self.lora_modules.iter().any(|modules| !modules.0.is_empty())
    }

    /// Where no fine-tune can come, nothing is set aside for any.
    pub fn set_limits(&self, limits: &mut LimitOptions) -> Result<()> {
        ensure!(self.blends.is_empty() || self.expects_any(), "--blend needs fine-tunes, such as --lora-modules");
        if self.expects_any() {
            limits.max_loras =
                Some(NonZeroU16::new(self.max_loras).context("--max-loras is 0, so no fine-tune could run")?);
            limits.max_lora_rank = self.max_lora_rank;
        }
        Ok(())
    }
}
