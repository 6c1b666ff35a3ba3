//! `--name-store`: the names that `mkml promote` has given, which every replica follows.

use std::sync::Arc;
use std::time::{Duration, Instant};

use mkml_store::{Promotions, Store, redact};
use tokio::time::{sleep, timeout};

use super::lora_store::{ANSWER_TIMEOUT, period_of};
use crate::{Blend, Catalog};

/// A replica without its names would refuse their requests. But one that may not read them has other names to serve.
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(30);

struct Follower {
    store: Store,
    is_failing: bool,
}

/// Returns once the names have been read, and follows them from then on.
pub(crate) async fn follow(store: Store, catalog: &Arc<Catalog>) {
    let period = period_of(&store);
    let mut follower = Follower { store, is_failing: false };
    let start = Instant::now();
    while !follower.poll(catalog).await && start.elapsed() < FIRST_READ_TIMEOUT {
        sleep(period).await;
    }
    let followed = Arc::downgrade(catalog);
    tokio::spawn(async move {
        loop {
            sleep(period).await;
            let Some(catalog) = followed.upgrade() else { return };
            follower.poll(&catalog).await;
        }
    });
}

impl Follower {
    /// Returns whether the names could be read. If not, they stay as they were.
    async fn poll(&mut self, catalog: &Catalog) -> bool {
        let outcome = match timeout(ANSWER_TIMEOUT, Promotions::read(&self.store)).await {
            Ok(read) => read.map_err(|error| redact(&error.to_string())),
            Err(_) => Err(format!("no answer came in {ANSWER_TIMEOUT:?}")),
        };
        match &outcome {
            Ok(promotions) => catalog.set_promoted(blends(promotions, catalog)),
            Err(cause) if !self.is_failing => tracing::warn!("cannot read --name-store, and will keep trying: {cause}"),
            Err(_) => {}
        }
        self.is_failing = outcome.is_err();
        outcome.is_ok()
    }
}

fn blends(promotions: &Promotions, catalog: &Catalog) -> Vec<Blend> {
    let base = catalog.base();
    let own_id = base.submission_id.as_deref().unwrap_or(base.model().name());
    let member = |(id, &share): (&String, &f64)| (if *id == promotions.base { own_id } else { id }.into(), share);
    let blend = |(name, shares): (&String, &mkml_store::Shares)| Blend {
        name: name.clone(),
        weights: shares.iter().map(member).collect(),
        is_promoted: true,
        base: Some(own_id.into()),
    };
    promotions.current().map(blend).collect()
}
