//! A child process of the command.

use std::fs::File;

use mkml_flywheel::Flywheel;
use mkml_store::Store;

use crate::fine_tunes::{Servers, check_fine_tunes, relocate_entries};
use crate::link::Link;
use crate::local::{self, LocalServer, Log};
use crate::run::{Run, Site};
use crate::{Result, Stage};

pub(crate) struct Local;

impl Site for Local {
    const OUTLIVES_COMMAND: bool = false;

    async fn make_weights(&self, run: &Run<'_>) -> Result<()> {
        let variables = run.target.variables()?;
        match run.registry.weights(&run.record)? {
            Store::Folder(out) => run.quantize(local::quantize(&run.record, Some(&out), &variables)).await.map(drop),
            Store::Bucket(bucket) => {
                let folder = run.quantize(local::quantize(&run.record, None, &variables)).await?;
                // The folder is in the cache, where this lock keeps `mkml cache prune` from it.
                let _lock = File::open(&folder).and_then(|folder| folder.lock_shared().map(|()| folder));
                run.stages
                    .run(Stage::Upload, async { Ok(bucket.upload(&Flywheel::open(&folder)?, false).await?) })
                    .await
            }
        }
    }

    fn can_evaluate_first(&self) -> bool {
        true
    }

    async fn evaluate(&self, run: &Run<'_>, arguments: &[String]) -> Result<()> {
        local::run(arguments, &run.target.variables()?).await
    }

    async fn start(&self, run: &Run<'_>, port: u16, log: Log) -> Result<Link> {
        let Run { registry, target, record, stages } = run;
        let mut variables = target.variables()?;
        variables.extend(run.api_key().map(|key| ("MKML_API_KEY".into(), key.into())));
        let (name, votes) = registry.battle_log_variable(run.id());
        let has_battles = record.capacity.is_some() || target.has_own_fine_tunes()?;
        if has_battles && std::env::var_os(name).is_none() {
            variables.entry(name.into()).or_insert(votes);
        }
        variables.extend([registry.name_store_variable(record)].map(|(name, store)| (name.into(), store)));
        relocate_entries(registry, record).await?;
        let model = LocalServer::model_of(registry, record)?;
        let mut server = stages.run(Stage::Deploy, LocalServer::start(record, model, port, &variables, log)).await?;
        stages.run(Stage::Ready, server.ready()).await?;
        check_fine_tunes(registry, run.api_key(), record, Servers::Child(&server.url)).await?;
        Ok(Link::Local(server.into()))
    }
}
