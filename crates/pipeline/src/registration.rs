//! Gives a release of the Helm chart a record. Helm keeps its objects, and mkml adds fine-tunes and names through the store.

use std::io::Write;
use std::path::Path;

use mkml_store::Store;

use crate::cluster::Cluster;
use crate::record::check_id;
use crate::sources::is_url;
use crate::turns::{Manner, in_turn};
use crate::weights::{claim_weights, finished_weights};
use crate::{Kind, Record, Registry, Result, cannot, fail};

/// A rerun takes in what an upgrade of the release has changed.
pub async fn register(
    registry: &Registry,
    id: &str,
    context: Option<String>,
    namespace: Option<String>,
) -> Result<Record> {
    check_id(id)?;
    let cluster = Cluster::at(id, Kind::Kubernetes, context, namespace).await?;
    let release = cluster.release().await?;
    if release.folder != Some(registry.folder(id).to_string()) {
        return fail(format!(
            "the pods of {id} do not follow {}. Give the chart's `store` as --store",
            registry.root()
        ));
    }
    let Some(model) = release.model.filter(|model| is_url(model)) else {
        return fail(format!("{id} has no weights in S3. Set the chart's `model` to the --out of `mkml quantize`"));
    };
    if !Store::open(Path::new(&model))?.holds_model().await? {
        return fail(format!(
            "{model} holds no quantized model. Set the chart's `model` to the --out of `mkml quantize`"
        ));
    }

    let mut file = tempfile::NamedTempFile::new().map_err(cannot("write a temporary file"))?;
    file.write_all(release.submission.as_bytes()).map_err(cannot("write a temporary file"))?;
    let mut found = Record::for_file(file.path(), Some(id), None).map_err(cannot("read the release's submission"))?;
    found.check_templates()?;
    found.weights = Some(finished_weights(registry, &model).await?);
    found.capacity = release.capacity;
    found.placement = Some(cluster.placement);
    let work = async {
        claim_weights(registry, registry.enter_release(&found).await?, &found).await?;
        registry.get(id).await
    };
    in_turn(registry, id, Manner::Steadfast, Box::pin(work)).await
}
