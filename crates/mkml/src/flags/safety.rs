//! The flags of a server's safety model.

use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;
use mkml_chat::Submission;
use mkml_core::SafetyOptions;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Safety")]
pub struct SafetyArgs {
    /// A text classifier, such as unitary/toxic-bert. A candidate that it flags cannot win, and its text is withheld
    #[arg(long, env = "MKML_SAFETY_MODEL", value_name = "SOURCE")]
    safety_model: Option<String>,
    /// Its labels that make a reply unsafe
    #[arg(long, env = "MKML_UNSAFE_LABELS", value_name = "LABELS", value_delimiter = ',')]
    unsafe_labels: Vec<String>,
    /// Flag a reply from this probability on [default: 0.5]
    #[arg(long, env = "MKML_SAFETY_THRESHOLD", value_name = "PROBABILITY")]
    safety_threshold: Option<f32>,
    /// Take its labels as independent, even if its config does not say so
    #[arg(long, env = "MKML_MULTI_LABEL", value_parser = BoolishValueParser::new())]
    multi_label: bool,
}

impl SafetyArgs {
    /// A file's labels belong to the file's model, and the variable may be meant for `mkml score`.
    pub fn options(self, file: &Submission) -> Result<SafetyOptions> {
        let has_files_labels =
            !file.unsafe_labels.is_empty() && (self.safety_model.is_none() || self.unsafe_labels.is_empty());
        let mut options = SafetyOptions::default();
        options.model = self.safety_model.or(file.safety_repo.clone());
        options.policy.unsafe_labels = if has_files_labels { file.unsafe_labels.clone() } else { self.unsafe_labels };
        options.policy.multi_label = self.multi_label;
        options.threshold = self.safety_threshold.or(file.safety_threshold);
        if options.model.is_none() {
            ensure!(
                !has_files_labels && options.threshold.is_none(),
                "unsafe labels and a safety threshold need --safety-model or safety_repo"
            );
            if !options.policy.unsafe_labels.is_empty() {
                tracing::warn!("no reply is judged, since --unsafe-labels comes without --safety-model");
            }
        }
        Ok(options)
    }
}
