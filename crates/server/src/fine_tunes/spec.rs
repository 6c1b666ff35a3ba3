//! A fine-tune to load: its name, its source and its submission.

use std::fs;

use mkml_chat::Submission;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::ApiError;
use crate::json::Body;

const MAX_NAME_BYTES: usize = 256;
const MAX_SOURCE_BYTES: usize = 4096;

#[derive(Clone)]
pub struct FineTuneSpec {
    pub(crate) name: String,
    pub(crate) source: String,
    /// A submission file's JSON. `None` takes the base's.
    pub(crate) file: Option<Value>,
    /// Whether the file is a record's, which is whole: it inherits nothing more, and was checked when it was submitted.
    pub(crate) is_of_a_record: bool,
    pub(crate) submission_id: Option<String>,
    /// The keys of a submission file that say what the fine-tune is made from.
    pub(crate) sources: Map<String, Value>,
    /// Whether it may take the place of one with the same name.
    pub(crate) replaces: bool,
    pub(crate) awaits_gate: bool,
}

impl FineTuneSpec {
    /// `source` is an adapter folder, an `s3://` prefix, or a PEFT repo or folder. `submission` is a submission file's JSON.
    pub fn new(name: String, source: String, submission: Option<&Value>) -> Result<Self, ApiError> {
        check_name("lora_name", &name)?;
        if source.is_empty() || source.len() > MAX_SOURCE_BYTES || source.contains(char::is_control) {
            let problem = format!("must have from 1 to {MAX_SOURCE_BYTES} bytes, and no control characters");
            return Err(ApiError::invalid("lora_path", problem));
        }
        // An exported file is used from another working directory.
        let repo = fs::canonicalize(&source).map_or_else(|_| source.clone(), |path| path.to_string_lossy().into());
        let sources = Map::from_iter([("model_repo".into(), repo.into())]);
        submission.iter().try_for_each(|json| check_file(json, &source))?;
        Ok(Self {
            name,
            source,
            file: submission.cloned(),
            is_of_a_record: false,
            submission_id: None,
            sources,
            replaces: false,
            awaits_gate: false,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// What the fine-tune answers to, each with its key in a body.
    pub(crate) fn names(&self) -> impl Iterator<Item = (&'static str, &str)> {
        [("lora_name", self.name.as_str())]
            .into_iter()
            .chain(self.submission_id.as_deref().map(|id| ("submission_id", id)))
    }

    /// The same again, under its name and a number.
    pub fn numbered(&self, number: usize) -> Self {
        Self { name: format!("{}-{number}", self.name), ..self.clone() }
    }

    /// Its file's settings, over those of its base.
    pub(crate) fn submission(&self, base: &Submission) -> Result<Submission, ApiError> {
        let Some(file) = &self.file else { return Ok(base.clone()) };
        if self.is_of_a_record {
            return Ok(Submission::from_json(file)?);
        }
        let submission = Submission::from_json(&Submission::inheriting(file, &Submission::heritage(&json!(base))))?;
        submission.check_slips(base)?;
        Ok(submission)
    }

    /// From a body of `/v1/load_lora_adapter`.
    pub(crate) fn read(body: &Body) -> Result<Self, ApiError> {
        let LoadRequest { lora_name, lora_path, submission, submission_id, load_inplace, awaits_gate } = body.read()?;
        let mut fine_tune = Self::new(lora_name, lora_path, submission.as_ref())?;
        if let Some(id) = &submission_id {
            check_name("submission_id", id)?;
            // A record's adapter was made from what its file names.
            fine_tune.sources.extend(submission.iter().flat_map(Submission::source_keys));
        }
        Ok(Self { submission_id, replaces: load_inplace, awaits_gate, ..fine_tune })
    }
}

/// The inference gateway splits a list of names at commas, and trims each.
pub(crate) fn check_name(field: &str, name: &str) -> Result<(), ApiError> {
    if name.is_empty() || name.len() > MAX_NAME_BYTES {
        return Err(ApiError::invalid(field, format!("must have from 1 to {MAX_NAME_BYTES} bytes")));
    }
    if name.contains(|c: char| c == ',' || c.is_control()) || name.trim() != name {
        return Err(ApiError::invalid(field, "cannot have a comma, a control character or a space at an end"));
    }
    Ok(())
}

fn check_file(json: &Value, source: &str) -> Result<(), ApiError> {
    if !json.is_object() {
        return Err(ApiError::invalid("submission", "is not valid: expected an object"));
    }
    let submission = Submission::from_json(json)
        .map_err(|invalid| ApiError::from(invalid).renamed(|field| format!("submission.{field}")))?;
    // The repo's newest commit would be served in its place.
    if submission.model_repo == source && json["revision"].is_string() {
        let problem = "cannot be applied here. Make an adapter folder with `mkml quantize --revision --onto`";
        return Err(ApiError::invalid("submission.revision", problem));
    }
    Ok(())
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct LoadRequest {
    /// What requests give as `model`.
    pub lora_name: String,
    /// An adapter folder, an `s3://` prefix, or a PEFT repo or folder, as the server sees it.
    lora_path: String,
    /// A submission file's content, which gives `/chat` its defaults. What it leaves out is the base's.
    #[schema(value_type = Option<Object>)]
    submission: Option<Value>,
    /// Answers and votes carry it, and requests may give it as `model`.
    submission_id: Option<String>,
    /// Whether to replace a fine-tune of the same name.
    #[serde(default)]
    load_inplace: bool,
    /// Whether to keep the fine-tune out of battles and blends.
    #[serde(default)]
    awaits_gate: bool,
}
