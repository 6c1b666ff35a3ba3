//! Reads a release of the Helm chart from its objects.

use kube::ResourceExt;
use serde_json::Value;

use super::Cluster;
use super::manifests::{MANAGER, labels};
use super::names::{CONFIG_MAP, DEPLOYMENT};
use super::objects::items;
use super::pod::SUBMISSION_FILE;
use crate::record::LoraCapacity;
use crate::{Result, fail};

/// What its pods serve.
pub(crate) struct Release {
    /// The text of the submission file.
    pub submission: String,
    /// Absent if each pod quantizes the submission's repo.
    pub model: Option<String>,
    /// Its folder in the store.
    pub folder: Option<String>,
    pub capacity: Option<LoraCapacity>,
}

impl Cluster {
    pub async fn release(&self) -> Result<Release> {
        let id = &self.id;
        let Some(deployment) = self.get(DEPLOYMENT, id).await? else {
            return fail(format!("there is no Deployment {id} in the namespace {}", self.placement.namespace));
        };
        let pod = &deployment.data["spec"]["template"];
        let has_our_pods = labels(id).iter().all(|&(name, value)| pod["metadata"]["labels"][name] == value);
        let is_submitted = deployment.labels().get(labels(id)[0].0).is_some_and(|manager| manager == MANAGER);
        let files = self.get(CONFIG_MAP, id).await?.map(|map| map.data).unwrap_or_default();
        let Some(submission) = files["data"][SUBMISSION_FILE].as_str().filter(|_| has_our_pods && !is_submitted) else {
            return fail(format!("the Deployment {id} does not come from mkml's Helm chart"));
        };

        let container = &pod["spec"]["containers"][0];
        let arguments = Vec::from_iter(items(&container["args"]).filter_map(text));
        let number = |flag: &str| arguments.iter().find_map(|argument| argument.strip_prefix(flag)?.parse().ok());
        let capacity = number("--max-loras=").zip(number("--max-lora-rank="));
        let folder = items(&container["env"]).find(|variable| variable["name"] == "MKML_NAME_STORE");
        Ok(Release {
            submission: submission.into(),
            model: arguments.get(1).filter(|model| !model.starts_with("--")).cloned(),
            folder: folder.and_then(|variable| text(&variable["value"])),
            capacity: capacity.map(|(max_loras, max_lora_rank)| LoraCapacity { max_loras, max_lora_rank }),
        })
    }

    /// Refuses to call a release gone while it is still billed.
    pub async fn check_is_uninstalled(&self) -> Result<()> {
        match self.get(DEPLOYMENT, &self.id).await? {
            Some(_) => fail(format!("its Deployment is Helm's. Run `helm uninstall {}` first", self.id)),
            None => Ok(()),
        }
    }
}

/// As the container gets it.
fn text(value: &Value) -> Option<String> {
    Some(value.as_str()?.replace("$$", "$"))
}
