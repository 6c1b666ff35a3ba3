//! One client's use of the service: prepare, generate, answer, all within the memory budget.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use mkml_core::{CutReplies, Model, Ranked, Ranking, RewardContext};
use mkml_engine::{Completion, Reply, Request};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::fine_tunes::blend::Lot;
use crate::fine_tunes::catalog::Choice;
use crate::json::{Body, ModelChoice};
use crate::memory::budget::{Budget, MIB, Reservation, Reserved};
use crate::memory::{budget, footprint};
use crate::metrics::request_log::RequestLog;
use crate::{ApiError, Blend, Catalog, Service};

#[derive(Clone)]
pub struct Call {
    pub(crate) catalog: Arc<Catalog>,
    /// The model that the request named. It keeps it, even if that is unloaded or replaced.
    chosen: Arc<OnceLock<Choice>>,
    /// What its path calls the model.
    path_name: Option<String>,
    /// Its `x-conversation-id`.
    pub(crate) conversation_id: Option<Arc<str>>,
    pub(crate) record: Option<Arc<RequestLog>>,
    budget: Arc<Budget>,
    /// For what it keeps while it waits, and then for its answer.
    held: Arc<Mutex<Reservation>>,
    /// A server that drains waits until no call has it.
    _presence: Arc<()>,
}

impl Call {
    pub(crate) fn new(
        catalog: Arc<Catalog>,
        record: Option<Arc<RequestLog>>,
        budget: Arc<Budget>,
        presence: Arc<()>,
    ) -> Self {
        let held = Mutex::new(budget.answers.reserve()).into();
        Self {
            catalog,
            chosen: Arc::default(),
            path_name: None,
            conversation_id: None,
            record,
            budget,
            held,
            _presence: presence,
        }
    }

    pub(crate) async fn rank(
        &self,
        reward_context: Option<RewardContext>,
        cut_replies: CutReplies,
        replies: Vec<Reply>,
    ) -> Result<Ranking, ApiError> {
        let is_by_reward = reward_context.is_some() && !replies.is_empty();
        let ranking = self.model().rank(reward_context, cut_replies, replies).await?;
        if is_by_reward {
            self.count_ranking(&ranking.candidates, ranking.time);
        }
        Ok(ranking)
    }

    /// For a ranking that a reward model made.
    pub(crate) fn count_ranking(&self, candidates: &[Ranked], time: Duration) {
        if let Some(record) = &self.record {
            record.add_ranking(candidates[0].score, time, &self.service().metrics);
        }
    }

    /// The base's, until another is chosen.
    pub(crate) fn service(&self) -> &Service {
        self.chosen.get().map_or(self.catalog.base(), |choice| &choice.service)
    }

    /// The blend that drew its model.
    pub(crate) fn blend(&self) -> Option<&Blend> {
        self.chosen.get()?.blend.as_deref()
    }

    /// What a name comes to, for this request.
    pub(crate) fn choose(&self, name: &str, body: &Body) -> Result<Choice, ApiError> {
        self.choose_against(name, body, None)
    }

    /// The same, in a battle.
    pub(crate) fn choose_against(&self, name: &str, body: &Body, rival: Option<&Service>) -> Result<Choice, ApiError> {
        self.catalog.choose(name, || Lot::of(self.conversation_id.as_deref(), body), rival)
    }

    pub(crate) fn request_id(&self) -> String {
        self.record.as_ref().map_or_else(crate::random_id, |record| record.request_id.clone())
    }

    /// The same client's use of one more model.
    pub(crate) fn fork(&self, choice: Choice) -> Self {
        Self { chosen: Arc::new(choice.into()), ..self.clone() }
    }

    pub(crate) fn model(&self) -> &Model {
        self.service().model()
    }

    /// Chooses the model that the path or a body names, or else the base. If the path has, a body must agree.
    pub(crate) fn choose_by_body(&self, body: &Body) -> Result<(), ApiError> {
        // SillyTavern sends an empty name until one is chosen.
        let model = body.read::<ModelChoice>()?.model.filter(|name| !name.is_empty());
        let name = self.path_name.as_deref().or(model.as_deref()).unwrap_or(self.catalog.base().model().name());
        if self.chosen.get().is_none() {
            let choice = self.choose(name, body)?;
            if let Some(record) = self.record.as_ref().filter(|_| self.catalog.takes_fine_tunes()) {
                record.set_model(choice.service.metrics.clone());
            }
            self.chosen.get_or_init(|| choice);
        }
        let is_same = |model: &String| model == name || (self.blend().is_none() && self.service().answers_to(model));
        if let Some(other) = model.as_ref().filter(|model| !is_same(model)) {
            self.choose(other, body)?;
            return Err(ApiError::invalid("model", format!("differs from the path's, {name}")));
        }
        Ok(())
    }

    /// The same as [`Self::parse`], for a body that may name its model.
    pub(crate) async fn prepare<T: Send + 'static>(
        &self,
        json: Bytes,
        read: impl FnOnce(&Self, Body) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.parse(json, |call, body| {
            call.choose_by_body(&body)?;
            read(call, body)
        })
        .await
    }

    /// Parses a body, and has `read` reduce it to what the request needs while it waits. `read` must [`Self::hold`] that.
    pub(crate) async fn parse<T: Send + 'static>(
        &self,
        json: Bytes,
        read: impl FnOnce(&Self, Body) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let bytes = footprint::of_body(&json);
        if bytes > self.budget.largest_job() {
            let message = format!(
                "the body has so many values that parsing takes {} MiB, and the server's --request-memory allows {} MiB",
                bytes.div_ceil(MIB),
                self.budget.largest_job() / MIB
            );
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        self.work(bytes, move |call| read(call, Body::parse(&json)?)).await
    }

    /// Counts this much more against the budget, until the answer takes its place.
    pub(crate) fn hold(&self, bytes: usize) -> Result<(), ApiError> {
        let mut held = self.held.lock();
        let total = held.bytes().saturating_add(bytes);
        held.resize(total)
    }

    /// Checks a request, and sets memory aside for it and its replies.
    pub(crate) fn accept(&self, request: Request) -> Result<Request, ApiError> {
        self.model().engine().check(&request)?;
        self.hold(footprint::of_request(&request))?;
        Ok(request)
    }

    pub(crate) async fn generate(&self, request: Request) -> Result<Completion, ApiError> {
        let top_logprobs = request.top_logprobs;
        let completion = self.model().generate(request).await?;
        self.count(&completion, top_logprobs).map(|()| completion)
    }

    /// Adds replies to the metrics, and to the budget until the answer takes their place.
    pub(crate) fn count(&self, completion: &Completion, top_logprobs: usize) -> Result<(), ApiError> {
        if let Some(record) = &self.record {
            record.add(completion, &self.service().metrics);
        }
        self.hold(footprint::of_completion(completion, top_logprobs))
    }

    /// Holds what the reward model is to see.
    pub(crate) fn keep(&self, context: Option<RewardContext>) -> Result<Option<RewardContext>, ApiError> {
        self.hold(context.as_ref().map_or(0, RewardContext::size_bytes))?;
        Ok(context)
    }

    /// Makes the answer, which takes `bytes` for a moment beside copies of what is held.
    pub(crate) async fn answer<T: Serialize>(
        &self,
        bytes: usize,
        make: impl FnOnce(&Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<Response, ApiError> {
        self.answer_with(bytes, |call| call.respond(&make(call)?)).await
    }

    /// The same, for an answer that need not be JSON.
    pub(crate) async fn answer_with(
        &self,
        bytes: usize,
        make: impl FnOnce(&Self) -> Result<Response, ApiError> + Send + 'static,
    ) -> Result<Response, ApiError> {
        if bytes > self.budget.largest_job() {
            return Err(budget::answer_too_large(bytes, self.budget.largest_job()));
        }
        let bytes = bytes + 2 * self.held.lock().bytes();
        if bytes <= budget::LARGE_BYTES {
            return make(self);
        }
        self.work(bytes, make).await
    }

    pub(crate) fn respond(&self, answer: &impl Serialize) -> Result<Response, ApiError> {
        self.respond_with("application/json", serde_json::to_vec(answer).map_err(ApiError::internal)?)
    }

    /// The response counts against the budget until its client has read it.
    pub(crate) fn respond_with(&self, content_type: &'static str, bytes: Vec<u8>) -> Result<Response, ApiError> {
        self.held.lock().resize(bytes.len())?;
        let body = Bytes::from_owner(Reserved { bytes, reservation: self.held.clone() });
        Ok(([(header::CONTENT_TYPE, content_type)], body).into_response())
    }

    /// Takes the rest of a path, but for `suffix`, as the model's name. The choice waits for the body, as a blend's must.
    pub(crate) fn name_by_path(
        &mut self,
        path: Result<Path<String>, PathRejection>,
        suffix: &str,
    ) -> Result<Choice, ApiError> {
        let Some(name) = path.as_ref().ok().and_then(|path| path.strip_suffix(suffix)) else {
            return Err(ApiError::not_found(format!("the path must end in a model's name{suffix}")));
        };
        self.path_name = Some(name.into());
        self.choose(name, &Body(Value::Null))
    }

    /// A batch that is longer than the queue could never be taken whole.
    pub(crate) fn check_batch(&self, field: &str, requests: usize) -> Result<(), ApiError> {
        let most = self.model().engine().limits().queued_requests;
        if requests > most {
            return Err(ApiError::invalid(field, format!("may list up to {most}, the server's --max-queued-requests")));
        }
        Ok(())
    }

    /// An empty reservation on the same share as [`Self::hold`], for a holder that must not keep the service alive.
    pub(crate) fn reserve(&self) -> Reservation {
        self.budget.answers.reserve()
    }

    async fn work<T: Send + 'static>(
        &self,
        bytes: usize,
        job: impl FnOnce(&Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let call = self.clone();
        self.budget.work(bytes, move || job(&call)).await
    }
}

/// What ties an answer to the log and to the leaderboard.
#[derive(Clone, Serialize, ToSchema)]
pub(crate) struct Provenance {
    /// As in the log, and in the header `x-request-id`.
    request_id: String,
    /// Null for a model without a record.
    submission_id: Option<String>,
    /// Only if a blend or a promoted name was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    blend: Option<String>,
}

impl Provenance {
    pub fn of(call: &Call) -> Self {
        let blend = call.blend().map(|blend| blend.name.clone());
        Self { request_id: call.request_id(), submission_id: call.service().submission_id.clone(), blend }
    }
}
