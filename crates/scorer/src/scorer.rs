//! Runs a classifier on a thread of its own, so that the engine never waits for it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use mkml_loader::{Marked, TextEncoder};
use tokio::sync::oneshot;

use crate::{Classifier, Error, Result};

struct Job {
    context: Marked,
    replies: Vec<String>,
    answer: oneshot::Sender<Result<Vec<f32>>>,
}

/// Dropping it ends the thread, and frees the device.
pub struct Scorer {
    encoder: Arc<TextEncoder>,
    context_tokens: usize,
    backlog: Arc<AtomicUsize>,
    /// `None` only while being dropped.
    worker: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

impl Scorer {
    pub(crate) fn start(mut classifier: impl Classifier + 'static, encoder: TextEncoder) -> Result<Self> {
        let (encoder, backlog, (jobs, inbox)) =
            (Arc::new(encoder), Arc::<AtomicUsize>::default(), mpsc::channel::<Job>());
        let context_tokens = classifier.max_tokens() * 3 / 4;
        let (own_encoder, own_backlog) = (encoder.clone(), backlog.clone());
        let work = move || {
            let jobs = inbox.into_iter().inspect(|_| _ = own_backlog.fetch_sub(1, Relaxed));
            for Job { context, replies, answer } in jobs.filter(|job| !job.answer.is_closed()) {
                match classifier.logits(&own_encoder, &context, &replies) {
                    Err(Error::Device(error)) => return tracing::error!("the reward model has stopped: {error}"),
                    logits => drop(answer.send(logits.and_then(scores))),
                }
            }
        };
        let thread = thread::Builder::new().name("mkml-scorer".into()).spawn(work).map_err(|_| Error::Stopped)?;
        Ok(Self { encoder, context_tokens, backlog, worker: Some((jobs, thread)) })
    }

    pub fn encoder(&self) -> &TextEncoder {
        &self.encoder
    }

    /// The longest context that leaves room for a reply.
    pub fn context_tokens(&self) -> usize {
        self.context_tokens
    }

    /// False after a device error.
    pub fn is_running(&self) -> bool {
        self.worker.as_ref().is_some_and(|(_, thread)| !thread.is_finished())
    }

    /// The requests that wait for their turn.
    pub fn backlog(&self) -> usize {
        self.backlog.load(Relaxed)
    }

    /// A score for each reply. The higher, the better.
    pub async fn score(&self, context: Marked, replies: Vec<String>) -> Result<Vec<f32>> {
        let (answer, scores) = oneshot::channel();
        self.backlog.fetch_add(1, Relaxed);
        self.worker
            .as_ref()
            .and_then(|(jobs, _)| jobs.send(Job { context, replies, answer }).ok())
            .ok_or(Error::Stopped)?;
        scores.await.map_err(|_| Error::Stopped)?
    }
}

impl Drop for Scorer {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}

/// The only logit, or the second of two.
fn scores(logits: Vec<Vec<f32>>) -> Result<Vec<f32>> {
    logits
        .iter()
        .map(|labels| labels.last().copied().filter(|score| score.is_finite()).ok_or(Error::NotFinite))
        .collect()
}
