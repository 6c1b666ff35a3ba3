//! The flags of speculative decoding.

use std::num::NonZeroU8;

use mkml_core::DraftOptions;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Drafts")]
pub struct DraftArgs {
    /// A small model with MODEL's tokenizer, whose guesses MODEL checks in its spare rows. It changes no reply
    #[arg(long, env = "MKML_DRAFT_MODEL", value_name = "SOURCE")]
    draft_model: Option<String>,
    /// Always draft so many tokens, while rows allow [default: the scheduler chooses for each step, down to none]
    #[arg(long, env = "MKML_DRAFT_TOKENS", value_name = "N")]
    draft_tokens: Option<NonZeroU8>,
    /// With --random-weights, which accept nothing: accept this share of the drafted tokens, for timing
    #[arg(long, env = "MKML_DRAFT_ACCEPTANCE", value_name = "SHARE")]
    draft_acceptance: Option<f32>,
}

impl DraftArgs {
    /// The flag overrules a submission's `draft_repo`, and an empty one asks for no drafter.
    pub fn options(self, draft_repo: Option<String>) -> DraftOptions {
        let mut options = DraftOptions::default();
        options.model = self.draft_model.or(draft_repo).filter(|name| !name.is_empty());
        options.tokens = self.draft_tokens;
        options.forced_acceptance = self.draft_acceptance;
        options
    }
}
