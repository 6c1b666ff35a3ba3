//! A fine-tune answers to its name once it is loaded, and joins battles and blends only once it has passed the gate.

use std::time::Duration;

use mkml_store::redact;

use super::request::request_for;
use super::served;
use super::thresholds::Thresholds;
use crate::fine_tunes::ServingBase;
use crate::{Record, Registry, Result, fail};

/// For `deploy` and `wait`, which have no `eval` stage: the last verdict or the saved findings decide, or else the servers' answers.
///
/// A fine-tune that falls short still answers to its name.
pub(crate) async fn admit_if_sound(
    registry: &Registry,
    api_key: Option<&str>,
    id: &str,
    base: &ServingBase<'_>,
    timeout: Duration,
) -> Result<()> {
    let record = registry.get(id).await?;
    if !record.awaits_gate {
        return Ok(());
    }
    match check_served(registry, api_key, &record, base).await {
        Ok(()) => base.admit(timeout).await,
        Err(fault) => {
            let fault = redact(&fault.to_string());
            tracing::warn!("{id} is in no battle or blend until `mkml submit {id}` passes it: {fault}");
            Ok(())
        }
    }
}

async fn check_served(
    registry: &Registry,
    api_key: Option<&str>,
    record: &Record,
    base: &ServingBase<'_>,
) -> Result<()> {
    if record.failed_gate {
        return fail("it has failed the eval stage");
    }
    if let Some(quality) = record.quality() {
        return Thresholds::default().check(quality);
    }
    let link = base.link().await?;
    let request = request_for(registry, record, None, None).await?;
    Thresholds::default().check(&served::evaluate(&link.endpoint(api_key)?, record, &request).await?)
}
