//! A submission file, as Chaiverse's users write it.

use std::path::Path;

use mkml_flywheel::Profile;
use mkml_loader::{Pattern, SourceOptions};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::{Error, Formatter, Invalid, Result, lenient};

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
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GenerationParams {
    pub temperature: f32,
    pub top_p: f32,
    pub min_p: f32,
    /// 0 or -1 keeps every token.
    pub top_k: i64,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub stopping_words: Vec<String>,
    pub max_input_tokens: usize,
    pub best_of: usize,
    pub max_output_tokens: usize,
    /// The tokens of context that the reward model sees. By default 256, or through its chat template all that it can.
    pub reward_max_token_input: Option<usize>,
}

impl GenerationParams {
    /// The keys that OpenAI's routes spell otherwise, or lack.
    pub(crate) const OWN_NAMES: [&str; 4] =
        ["stopping_words", "max_input_tokens", "max_output_tokens", "reward_max_token_input"];

    /// For a reward model that reads a text, and not a chat.
    pub fn reward_text_tokens(&self) -> usize {
        self.reward_max_token_input.unwrap_or(256)
    }
}

impl Default for GenerationParams {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            min_p: 0.0,
            top_k: 40,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            stopping_words: vec!["\n".into()],
            max_input_tokens: 1024,
            best_of: 8,
            max_output_tokens: 64,
            reward_max_token_input: None,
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
            keys.extend(whole[group].as_object().cloned().unwrap_or_default());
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
