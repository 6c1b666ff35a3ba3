//! The flags that say how to open a model.

use anyhow::Result;
use clap::builder::BoolishValueParser;
use mkml_core::{OpenOptions, QuantizedModel};
use mkml_flywheel::Profile;
use mkml_loader::{Pattern, SourceOptions};

use super::backend::BackendArgs;

pub const MODEL_HELP: &str =
    "A flywheel folder or s3:// prefix, or a Hugging Face repo or checkpoint folder to quantize once and cache";

#[derive(Clone, clap::Args)]
pub struct ModelArgs {
    /// How to quantize MODEL, unless it is a flywheel folder: q4 or s0 [default: q4]
    #[arg(long, env = "MKML_PROFILE")]
    profile: Option<Profile>,
    /// A submission's. Unlike the flag, it gives way to a flywheel folder's.
    #[arg(skip)]
    pub default_profile: Option<Profile>,
    #[command(flatten)]
    pub source: SourceArgs,
    /// A submission's, which give way to the flags.
    #[arg(skip)]
    pub default_source: SourceOptions,
    /// Read only MODEL's config.json, and make its weights up: for timing a shape such as models/mistral-small-24b
    #[arg(long, env = "MKML_RANDOM_WEIGHTS", value_parser = BoolishValueParser::new())]
    random_weights: bool,
    /// Leave s0's second passes out of the random weights, to time what they cost
    #[arg(long, env = "MKML_NO_SECOND_PASSES", requires = "random_weights", value_parser = BoolishValueParser::new())]
    no_second_passes: bool,
    #[command(flatten)]
    pub backend: BackendArgs,
}

impl ModelArgs {
    pub fn open(&self, name: &str) -> Result<QuantizedModel> {
        let mut options = OpenOptions::default();
        options.profile = self.profile;
        options.default_profile = self.default_profile.unwrap_or_default();
        options.random_weights = self.random_weights;
        options.no_second_passes = self.no_second_passes;
        options.source = self.source_options();
        QuantizedModel::open(name, &options, self.backend.choose()?)
    }

    pub fn source_options(&self) -> SourceOptions {
        let flags = self.source.options();
        let defaults = self.default_source.clone();
        SourceOptions {
            revision: flags.revision.or(defaults.revision),
            base: flags.base.or(defaults.base),
            pattern: flags.pattern.or(defaults.pattern),
        }
    }
}

#[derive(Clone, clap::Args)]
pub struct SourceArgs {
    /// A branch, tag or commit of the repo
    #[arg(long, env = "MKML_REVISION")]
    revision: Option<String>,
    /// The repo or folder that a fine-tune was trained on [default: the one that a LoRA adapter names]
    #[arg(long, env = "MKML_BASE", value_name = "SOURCE")]
    base: Option<String>,
    /// Which file splits words, if the two differ: tokenizer.json or tekken.json [default: tokenizer.json]
    #[arg(long, env = "MKML_TOKENIZER_PATTERN", value_name = "FILE")]
    tokenizer_pattern: Option<Pattern>,
}

impl SourceArgs {
    pub fn options(&self) -> SourceOptions {
        SourceOptions { revision: self.revision.clone(), base: self.base.clone(), pattern: self.tokenizer_pattern }
    }
}
