//! `--dry-run` for a fine-tune.

use std::fmt;

use serde::Serialize;

use super::ServingBase;
use crate::{Record, Registry, Result, Target, fail};

/// What submitting a fine-tune would do.
#[derive(Serialize)]
pub struct DryRun {
    submission_id: String,
    base: String,
    /// What requests would call it.
    name: String,
    /// The arguments of the `mkml` that makes the adapter, unless that is made already.
    quantize: Option<Vec<String>>,
    /// Whether a Job runs that, and not this machine.
    job: bool,
    /// The file that has the base's servers load it.
    entry: String,
    addresses: Vec<String>,
}

impl DryRun {
    /// Refuses what the records and flags rule out. It changes nothing, and asks no cluster or server.
    pub async fn new(registry: &Registry, target: &Target, record: &Record) -> Result<Self> {
        let id = &record.submission_id;
        let Some(base) = ServingBase::of(registry, None, record).await? else {
            return fail(format!("{id} is no fine-tune"));
        };
        base.check(record, target).await?;
        let is_made = !record.is_from_file && registry.has_weights(record).await?;
        let recipe = if is_made { None } else { Some(base.recipe(record, target).await?) };
        let pods = base.record.placement.iter().map(|placement| placement.url.clone());
        Ok(Self {
            submission_id: id.clone(),
            base: base.id().into(),
            name: base.name.clone(),
            job: recipe.as_ref().is_some_and(|recipe| recipe.in_job),
            quantize: recipe.map(|recipe| recipe.arguments),
            entry: format!("{}/{}", base.lora_store(), base.entry_name()),
            addresses: pods.chain(base.record.servers.iter().map(|lease| lease.url.clone())).collect(),
        })
    }
}

impl fmt::Display for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "id         {}", self.submission_id)?;
        writeln!(f, "onto       {}, under the name {}", self.base, self.name)?;
        match &self.quantize {
            Some(arguments) if self.job => {
                writeln!(f, "quantize   in a Job without a GPU: mkml {}", arguments.join(" "))?
            }
            Some(arguments) => writeln!(f, "quantize   on this machine: mkml {}", arguments.join(" "))?,
            None => writeln!(f, "quantize   finished already")?,
        }
        writeln!(f, "deploy     write {}", self.entry)?;
        write!(f, "ready      once every server at {} has loaded it, with no restart", self.addresses.join(" and "))
    }
}
