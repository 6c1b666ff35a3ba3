//! The commands that change a submission take turns, so commands that overlap give the result of one order or the other.

use std::pin::Pin;
use std::time::Duration;

use mkml_store::StoreLock;
use tokio::time::sleep;

use crate::{Error, Registry, Result, fail};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const STOP_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// How a command behaves toward others that want the same submission.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Manner {
    /// Waits for its turn, and ends early for a teardown, which would undo its work.
    Yielding,
    /// Waits for its turn, and finishes.
    Steadfast,
    /// The same, but asks a yielding command to end, since a Job may take half an hour.
    Urgent,
}

pub(crate) async fn in_turn<T>(
    registry: &Registry,
    id: &str,
    manner: Manner,
    work: Pin<Box<impl Future<Output = Result<T>>>>,
) -> Result<T> {
    let store = registry.root();
    let request_to_stop = format!(".{id}.stop");
    let mut has_waited = false;
    let turn = loop {
        if let Some(turn) = StoreLock::try_take(store, &format!(".{id}.lock")).await? {
            break turn;
        }
        if !std::mem::replace(&mut has_waited, true) {
            tracing::info!("waiting for another command that is changing {id}");
        }
        if manner == Manner::Urgent {
            // Without the request, the wait is only longer.
            let _ = store.update(&request_to_stop, |_| Ok::<_, Error>(Vec::new())).await;
        }
        sleep(POLL_INTERVAL).await;
    };
    let asked_to_stop = async {
        loop {
            sleep(STOP_POLL_INTERVAL).await;
            // The teardown of a submission that has been protected meanwhile will be refused.
            if let Ok(Some(_)) = store.read(&request_to_stop).await
                && !registry.get(id).await.is_ok_and(|record| record.protected)
            {
                return;
            }
        }
    };
    let work = async {
        // A teardown that still waits asks again.
        if store.read(&request_to_stop).await?.is_some() {
            store.remove(&request_to_stop).await?;
        }
        work.await
    };
    let outcome = tokio::select! {
        biased;
        outcome = work => outcome,
        () = asked_to_stop, if manner == Manner::Yielding => fail(format!("{id} was torn down meanwhile")),
        () = turn.keep() => return fail(format!("another command has taken {id} over, as the store was out of reach")),
    };
    turn.end().await;
    outcome
}
