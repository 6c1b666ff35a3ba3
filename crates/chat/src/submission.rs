//! A submission file, as Chaiverse's users write it.

use std::path::Path;

use mkml_flywheel::Profile;
use mkml_loader::{Pattern, SourceOptions};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::{Error, Formatter, GenerationParams, Invalid, Result, lenient};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "File")]
pub struct Submission {
    pub model_repo: String,
    pub model_name: Option<String>,
    pub profile: Option<Profile>,
    pub generation_params: GenerationParams,
    pub formatter: Formatter,
    pub reward_repo: Option<String>,
    /// Without one, a reward model reads the conversation through its own chat template, if it has one.
    pub reward_formatter: Option<Formatter>,
    pub draft_repo: Option<String>,
    /// A text classifier. A candidate that it flags cannot win.
    pub safety_repo: Option<String>,
    pub unsafe_labels: Vec<String>,
    pub safety_threshold: Option<f32>,
}

/// Every key of the file: a [`Submission`]'s, and those of [`Submission::source_options`].
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    model_repo: String,
    revision: Option<String>,
    base: Option<String>,
    #[serde(default, deserialize_with = "pattern")]
    tokenizer_pattern: Option<Pattern>,
    model_name: Option<String>,
    profile: Option<Profile>,
    #[serde(default)]
    generation_params: GenerationParams,
    #[serde(default)]
    formatter: Formatter,
    reward_repo: Option<String>,
    reward_formatter: Option<Formatter>,
    draft_repo: Option<String>,
    safety_repo: Option<String>,
    #[serde(default)]
    unsafe_labels: Vec<String>,
    safety_threshold: Option<f32>,
}

fn pattern<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Option<Pattern>, D::Error> {
    let name = Option::<String>::deserialize(deserializer)?;
    name.map(|name| name.parse().map_err(serde::de::Error::custom)).transpose()
}

impl From<File> for Submission {
    fn from(file: File) -> Self {
        Self {
            model_repo: file.model_repo,
            model_name: file.model_name,
            profile: file.profile,
            generation_params: file.generation_params,
            formatter: file.formatter,
            reward_repo: file.reward_repo,
            reward_formatter: file.reward_formatter,
            draft_repo: file.draft_repo,
            safety_repo: file.safety_repo,
            unsafe_labels: file.unsafe_labels,
            safety_threshold: file.safety_threshold,
        }
    }
}

impl Submission {
    /// Also gives the file's JSON, tidied.
    pub fn read(path: &Path) -> Result<(Self, Value)> {
        let refuse = |problem: String| Error::Submission { path: path.into(), problem };
        let mut value: Value =
            serde_json::from_str(&mkml_loader::read_text(path)?).map_err(|e| refuse(format!("it is not JSON: {e}")))?;
        if !value.is_object() {
            return Err(refuse("it must hold a JSON object".into()));
        }
        lenient::tidy(&mut value);
        let submission = Self::from_json(&value).map_err(|invalid| refuse(invalid.to_string()))?;
        Ok((submission, value))
    }

    /// From a file's JSON object.
    pub fn from_json(json: &Value) -> std::result::Result<Self, Invalid> {
        let mut json = json.clone();
        lenient::tidy(&mut json);
        let submission: Self = lenient::parse(&json)?;
        submission.formatter.check("formatter")?;
        submission.reward_formatter.iter().try_for_each(|formatter| formatter.check("reward_formatter"))?;
        Ok(submission)
    }

    /// [`Formatter::check_slips`], for a file that no record has accepted. `accepted` has what the file inherits.
    pub fn check_slips(&self, accepted: &Self) -> std::result::Result<(), Invalid> {
        self.formatter.check_slips("formatter", &accepted.formatter)?;
        let earlier = accepted.reward_formatter.clone().unwrap_or_default();
        self.reward_formatter.iter().try_for_each(|formatter| formatter.check_slips("reward_formatter", &earlier))
    }

    /// The keys that a fine-tune's file may only repeat of its base's.
    pub const SAFETY_KEYS: [&str; 3] = ["safety_repo", "unsafe_labels", "safety_threshold"];

    /// The part of a file's JSON that its fine-tunes inherit.
    pub fn heritage(json: &Value) -> Map<String, Value> {
        let keys = ["generation_params", "formatter", "reward_formatter"];
        keys.into_iter()
            .filter_map(|key| Some((key.into(), json.get(key).filter(|it| it.is_object())?.clone())))
            .collect()
    }

    /// A fine-tune's JSON, with each key that it leaves out taken from its base's [`heritage`](Self::heritage).
    pub fn inheriting(json: &Value, heritage: &Map<String, Value>) -> Value {
        let mut whole = json.clone();
        lenient::tidy(&mut whole);
        for (group, inherited) in heritage {
            let mut keys = inherited.as_object().cloned().unwrap_or_default();
            lenient::overlay(&mut keys, whole[group].as_object().cloned().unwrap_or_default());
            whole[group] = keys.into();
        }
        whole
    }

    /// The part of a file's JSON that says what its model is made from.
    pub fn source_keys(json: &Value) -> Map<String, Value> {
        let keys = ["model_repo", "revision", "base", "tokenizer_pattern"];
        keys.into_iter().filter_map(|key| Some((key.into(), json.get(key)?.clone()))).collect()
    }

    /// How to open `model_repo`: the `revision`, `base` and `tokenizer_pattern` in a file's JSON.
    pub fn source_options(json: &Value) -> Result<SourceOptions> {
        let file: File = lenient::parse(json)?;
        Ok(SourceOptions { revision: file.revision, base: file.base, pattern: file.tokenizer_pattern })
    }
}
