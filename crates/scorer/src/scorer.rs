//! Runs a classifier on a thread of its own, so that the engine never waits for it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use mkml_chat::{ChatMessage, ChatTemplate};
use mkml_loader::TextEncoder;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

use crate::classifier::{Classifier, Reading};
use crate::context::Chat;
use crate::utilization::Utilization;
use crate::{Context, Error, Result};

struct Job {
    context: Context,
    replies: Vec<String>,
    answer: oneshot::Sender<Result<Vec<f32>>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Duty {
    Reward,
    Safety,
}

impl Duty {
    fn noun(self) -> &'static str {
        match self {
            Self::Reward => "reward model",
            Self::Safety => "safety model",
        }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Reward => {
                "Lower best_of or reward_max_token_input, or choose a smaller model. On a GPU, choose a decoder, such as GPT-2"
            }
            Self::Safety => "Lower best_of, or choose a smaller model",
        }
    }
}

/// When the job under way began.
#[derive(Default)]
struct JobStart(Mutex<Option<Instant>>);

impl JobStart {
    fn get(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock()
    }
}

/// Dropping it ends the thread, and frees the device.
pub struct Scorer {
    encoder: Arc<TextEncoder>,
    template: Option<Arc<ChatTemplate>>,
    context_tokens: usize,
    backlog: Arc<AtomicUsize>,
    job_start: Arc<JobStart>,
    timeout: Option<Duration>,
    /// `None` only while being dropped.
    worker: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

impl Scorer {
    pub(crate) fn start(mut classifier: Box<dyn Classifier>, reading: Reading, duty: Duty) -> Result<Self> {
        let encoder = Arc::new(reading.encoder);
        let template = reading.template.map(Arc::new);
        let backlog = Arc::<AtomicUsize>::default();
        let (jobs, inbox) = mpsc::channel::<Job>();
        let context_tokens = classifier.max_tokens() * 3 / 4;
        let (own_encoder, own_backlog) = (encoder.clone(), backlog.clone());
        let job_start = Arc::<JobStart>::default();
        let own_start = job_start.clone();
        let work = move || {
            let mut utilization = Some(Utilization::default());
            let jobs = inbox.into_iter().inspect(|_| _ = own_backlog.fetch_sub(1, Relaxed));
            for Job { context, replies, answer } in jobs.filter(|job| !job.answer.is_closed()) {
                let start = Instant::now();
                *own_start.get() = Some(start);
                let logits = classifier.logits(&own_encoder, &context, &replies);
                *own_start.get() = None;
                if let Some(share) = utilization.as_mut().and_then(|watch| watch.add(start, Instant::now())) {
                    tracing::warn!(
                        "ranking bounds the throughput: the {} was busy {:.0}% of the time. {}",
                        duty.noun(),
                        100.0 * share,
                        duty.remedy()
                    );
                    utilization = None;
                }
                match logits {
                    Err(Error::Device(error)) => return tracing::error!("the {} has stopped: {error}", duty.noun()),
                    logits => drop(answer.send(logits.and_then(scores))),
                }
            }
        };
        let thread = thread::Builder::new().name("mkml-scorer".into()).spawn(work).map_err(|_| Error::Stopped)?;
        Ok(Self { encoder, template, context_tokens, backlog, job_start, timeout: None, worker: Some((jobs, thread)) })
    }

    /// A device can hang without an error. While one request's scoring has taken longer than this, it counts as stopped.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    fn is_stuck(&self) -> bool {
        self.job_start.get().zip(self.timeout).is_some_and(|(start, timeout)| start.elapsed() > timeout)
    }

    pub fn encoder(&self) -> &TextEncoder {
        &self.encoder
    }

    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// A conversation through its chat template, in up to `tokens` if they are given. `None` if it has no template.
    /// With `is_open`, replies go on with the last message.
    pub fn chat_context(
        &self,
        messages: Vec<ChatMessage>,
        is_open: bool,
        tokens: Option<usize>,
    ) -> std::result::Result<Option<Context>, mkml_chat::Error> {
        let budget = tokens.unwrap_or(usize::MAX).min(self.context_tokens);
        let chat = self.template.as_ref().map(|template| Chat::new(template, &self.encoder, messages, is_open, budget));
        Ok(chat.transpose()?.map(Context::Chat))
    }

    /// The longest context that leaves room for a reply.
    pub fn context_tokens(&self) -> usize {
        self.context_tokens
    }

    /// False after a device error, and while it is past its timeout.
    pub fn is_running(&self) -> bool {
        self.worker.as_ref().is_some_and(|(_, thread)| !thread.is_finished()) && !self.is_stuck()
    }

    /// The requests that wait for their turn.
    pub fn backlog(&self) -> usize {
        self.backlog.load(Relaxed)
    }

    /// A score for each reply. The higher, the better.
    pub async fn score(&self, context: Context, replies: Vec<String>) -> Result<Vec<f32>> {
        let (answer, mut scores) = oneshot::channel();
        self.backlog.fetch_add(1, Relaxed);
        self.worker
            .as_ref()
            .and_then(|(jobs, _)| jobs.send(Job { context, replies, answer }).ok())
            .ok_or(Error::Stopped)?;
        while let Some(timeout) = self.timeout {
            match tokio::time::timeout(timeout.min(Duration::from_secs(1)), &mut scores).await {
                Ok(scores) => return scores.map_err(|_| Error::Stopped)?,
                Err(_) if self.is_stuck() => return Err(Error::Stopped),
                Err(_) => {}
            }
        }
        scores.await.map_err(|_| Error::Stopped)?
    }
}

impl Drop for Scorer {
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.worker.take() {
            drop(jobs);
            if !self.is_stuck() {
                // A panic there has been printed already.
                let _ = thread.join();
            }
        }
    }
}

/// The only logit, or of two the second's lead, which orders replies as its softmax does.
fn scores(logits: Vec<Vec<f32>>) -> Result<Vec<f32>> {
    let score = |labels: &Vec<f32>| match labels[..] {
        [bad, good] => good - bad,
        _ => labels[0],
    };
    logits.iter().map(|labels| Some(score(labels)).filter(|score| score.is_finite()).ok_or(Error::NotFinite)).collect()
}

#[cfg(test)]
mod tests {
    use mkml_loader::{PromptText, Tokenizer};

    use super::*;

    /// Answers once the sender is gone.
    struct Hanging(mpsc::Receiver<()>);

    impl Classifier for Hanging {
        fn max_tokens(&self) -> usize {
            8
        }

        fn logits(&mut self, _: &TextEncoder, _: &Context, _: &[String]) -> Result<Vec<Vec<f32>>> {
            self.0.recv().unwrap_err();
            Ok(Vec::new())
        }
    }

    #[tokio::test]
    async fn a_model_that_hangs_fails_its_request_and_stops_running() {
        let (_release, held) = mpsc::channel();
        let encoder = Tokenizer::placeholder(512).unwrap().into_encoder();
        let scorer = Scorer::start(Box::new(Hanging(held)), Reading::of_text(encoder), Duty::Reward)
            .unwrap()
            .with_timeout(Duration::from_millis(1));
        assert!(scorer.is_running());
        assert!(matches!(
            scorer.score(Context::Text(PromptText::template("a")), Vec::new()).await,
            Err(Error::Stopped)
        ));
        assert!(!scorer.is_running());
    }
}
