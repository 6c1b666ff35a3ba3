//! The models of one server: a base, and the fine-tunes that share its weights.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Instant;

use axum::http::StatusCode;
use futures_util::future::try_join_all;
use mkml_chat::Submission;
use mkml_core::ChatModel;
use parking_lot::{Mutex, RwLock};
use serde_json::{Value, json};
use tokio::sync::{OwnedMutexGuard, Semaphore};

use super::blend::Lot;
use crate::{ApiError, Blend, FineTuneSpec, Service};

/// Each takes memory and cores that requests could use. With two, one slow download holds up no other.
const LOADS_AT_ONCE: usize = 2;

/// A request keeps the model that it chose, so nothing that happens here reaches one in flight.
pub struct Catalog {
    base: Arc<Service>,
    fine_tunes: RwLock<BTreeMap<String, Loaded>>,
    /// Those of the flags come first.
    blends: RwLock<Vec<Arc<Blend>>>,
    reward_model: Option<String>,
    loads: Arc<Semaphore>,
    /// Changes to one name take turns.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

struct Loaded {
    service: Arc<Service>,
    owner: Owner,
    /// Then the fine-tune answers to its name alone, and is in no battle or blend.
    awaits_gate: bool,
}

/// What a request's name for a model came to.
#[derive(Clone)]
pub(crate) struct Choice {
    pub service: Arc<Service>,
    /// The blend that drew it.
    pub blend: Option<Arc<Blend>>,
}

/// Who loaded a fine-tune. No other may replace or unload it, or replicas would cease to agree with their store.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    /// By a flag or a route.
    Operator,
    Store,
}

impl Catalog {
    /// `reward_model` is the name that the base's was loaded by. Fails if a blend's name is taken.
    pub fn new(base: Service, reward_model: Option<String>, blends: Vec<Blend>) -> Result<Arc<Self>, ApiError> {
        for (index, Blend { name, .. }) in blends.iter().enumerate() {
            if base.answers_to(name) || blends[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(ApiError::invalid(name, "cannot name a blend, since it is taken"));
            }
        }
        Ok(Arc::new(Self {
            base: base.into(),
            fine_tunes: RwLock::default(),
            blends: RwLock::new(blends.into_iter().map(Arc::new).collect()),
            reward_model,
            loads: Semaphore::new(LOADS_AT_ONCE).into(),
            turns: Mutex::default(),
        }))
    }

    /// Fails if a blend has a model that is not loaded.
    pub fn check_blends(&self) -> Result<(), ApiError> {
        for blend in self.blends() {
            if let Some(absent) = blend.weights.keys().find(|model| self.find(model).is_err()) {
                return Err(ApiError::not_found(format!("the blend {} has {absent}, which is not loaded", blend.name)));
            }
        }
        Ok(())
    }

    /// Loads them a few at a time, and stops at the first that fails.
    pub async fn load_all(self: &Arc<Self>, fine_tunes: Vec<FineTuneSpec>) -> Result<(), ApiError> {
        let loads = fine_tunes.into_iter().map(|fine_tune| self.load(fine_tune, Owner::Operator));
        try_join_all(loads).await?;
        Ok(())
    }

    /// If it fails, what had the name goes on serving. Once it has begun to read, it goes on if its caller leaves.
    pub(crate) async fn load(self: &Arc<Self>, fine_tune: FineTuneSpec, owner: Owner) -> Result<(), ApiError> {
        let turn = self.turn(&fine_tune.name).await;
        self.check_name(&fine_tune, owner)?;
        let permit = self.loads.clone().acquire_owned().await;
        let catalog = self.clone();
        let load = move || {
            let _held = (turn, permit);
            let start = Instant::now();
            let service = catalog.open(&fine_tune)?.into();
            let loaded = Loaded { service, owner, awaits_gate: fine_tune.awaits_gate };
            let replaced = catalog.insert(&fine_tune, loaded)?;
            let verb = if replaced.is_some() { "replaced" } else { "loaded" };
            let FineTuneSpec { name, source, .. } = &fine_tune;
            tracing::info!("{verb} the fine-tune {name} from {source} in {:.1?}", start.elapsed());
            Ok(())
        };
        tokio::task::spawn_blocking(load).await.map_err(|_| ApiError::internal("loading the fine-tune panicked"))?
    }

    /// Loads of other names run beside this one, so the names are checked again.
    fn insert(&self, fine_tune: &FineTuneSpec, loaded: Loaded) -> Result<Option<Loaded>, ApiError> {
        let mut fine_tunes = self.fine_tunes.write();
        for (field, wanted) in fine_tune.names() {
            if fine_tunes.iter().any(|(name, other)| *name != fine_tune.name && other.service.answers_to(wanted)) {
                return Err(taken(field, wanted));
            }
        }
        Ok(fine_tunes.insert(fine_tune.name.clone(), loaded))
    }

    pub(crate) async fn unload(&self, name: &str, owner: Owner) -> Result<(), ApiError> {
        let _turn = self.turn(name).await;
        if !self.is_loaded_by(name, owner)? {
            return Err(ApiError::unknown_model(format!("no fine-tune named {name} is loaded")));
        }
        let removed = self.fine_tunes.write().remove(name);
        tracing::info!("unloaded the fine-tune {name}");
        tokio::task::spawn_blocking(|| drop(removed));
        Ok(())
    }

    pub(crate) fn base(&self) -> &Arc<Service> {
        &self.base
    }

    pub(crate) fn takes_fine_tunes(&self) -> bool {
        self.base.model().takes_fine_tunes()
    }

    /// In the order of their names.
    pub(crate) fn fine_tunes(&self) -> Vec<Arc<Service>> {
        self.fine_tunes.read().values().map(|loaded| loaded.service.clone()).collect()
    }

    pub(crate) fn awaits_gate(&self, service: &Service) -> bool {
        self.fine_tunes.read().get(service.model().name()).is_some_and(|loaded| loaded.awaits_gate)
    }

    pub(crate) fn set_awaits_gate(&self, name: &str, awaits_gate: bool) {
        if let Some(loaded) = self.fine_tunes.write().get_mut(name) {
            loaded.awaits_gate = awaits_gate;
        }
    }

    pub(crate) fn find(&self, name: &str) -> Result<Arc<Service>, ApiError> {
        if self.base.answers_to(name) || !self.takes_fine_tunes() {
            self.base.check_name(name)?;
            return Ok(self.base.clone());
        }
        let unknown = || ApiError::unknown_model(format!("model {name} is not served here. /v1/models lists what is"));
        let fine_tunes = self.fine_tunes.read();
        let by_id = || fine_tunes.values().find(|loaded| loaded.service.answers_to(name));
        fine_tunes.get(name).or_else(by_id).map(|loaded| loaded.service.clone()).ok_or_else(unknown)
    }

    /// As [`Self::find`], but a blend draws one of its models that are loaded, and have passed the gate.
    /// A promoted name draws `rival` only if it has no other.
    pub(crate) fn choose(
        &self,
        name: &str,
        lot: impl FnOnce() -> Lot,
        rival: Option<&Service>,
    ) -> Result<Choice, ApiError> {
        let Some(blend) = self.blend(name) else { return Ok(Choice { service: self.find(name)?, blend: None }) };
        let mut loaded = Vec::from_iter(blend.ranked(&lot()).filter_map(|model| self.find(model).ok()));
        loaded.sort_by_key(|service| blend.is_promoted && rival.is_some_and(|rival| std::ptr::eq(rival, &**service)));
        let admitted = loaded.iter().find(|service| !self.awaits_gate(service));
        // A name in production goes on answering, even if the gate has since failed all of its models.
        match admitted.or(loaded.first().filter(|_| blend.is_promoted)) {
            Some(service) => Ok(Choice { service: service.clone(), blend: Some(blend) }),
            None => Err(ApiError::unknown_model(format!("no model of the blend {name} is loaded"))),
        }
    }

    pub(crate) fn blends(&self) -> Vec<Arc<Blend>> {
        self.blends.read().clone()
    }

    /// A model keeps its own name.
    pub(crate) fn set_promoted(&self, mut promoted: Vec<Blend>) {
        promoted.retain(|blend| self.find(&blend.name).is_err());
        let mut blends = self.blends.write();
        blends.retain(|blend| !blend.is_promoted);
        blends.extend(promoted.into_iter().map(Arc::new));
    }

    fn blend(&self, name: &str) -> Option<Arc<Blend>> {
        self.blends.read().iter().find(|blend| blend.name == name).cloned()
    }

    fn check_name(&self, fine_tune: &FineTuneSpec, owner: Owner) -> Result<(), ApiError> {
        let name = &fine_tune.name;
        if self.base.answers_to(name) {
            return Err(ApiError::invalid("lora_name", format!("is {name}, which is the base model's name")));
        }
        for (field, wanted) in fine_tune.names() {
            if self.blend(wanted).is_some() || self.find(wanted).is_ok_and(|holder| holder.model().name() != name) {
                return Err(taken(field, wanted));
            }
        }
        if self.is_loaded_by(name, owner)? && !fine_tune.replaces {
            let problem = format!("is {name}, which has already been loaded. Set load_inplace to replace it");
            return Err(ApiError::invalid("lora_name", problem));
        }
        Ok(())
    }

    /// Fails if it is another's.
    fn is_loaded_by(&self, name: &str, owner: Owner) -> Result<bool, ApiError> {
        let message = match self.fine_tunes.read().get(name).map(|loaded| loaded.owner) {
            None => return Ok(false),
            Some(actual) if actual == owner => return Ok(true),
            Some(Owner::Store) => format!("{name} comes from --lora-store. Change or remove its file there"),
            Some(Owner::Operator) => format!("{name} has already been loaded, by --lora-modules or a request"),
        };
        Err(ApiError::new(StatusCode::CONFLICT, message))
    }

    /// It blocks.
    fn open(&self, fine_tune: &FineTuneSpec) -> Result<Service, ApiError> {
        let FineTuneSpec { name, source, .. } = fine_tune;
        let refuse = |status, cause: String| {
            ApiError::new(status, mkml_store::redact(&format!("cannot load the fine-tune {name}: {cause}")))
        };
        let submission = self.submission_of(fine_tune);
        let submission =
            submission.map_err(|problem| refuse(StatusCode::BAD_REQUEST, format!("its submission's {problem}")))?;
        if source.starts_with(['/', '.']) && matches!(Path::new(source).try_exists(), Ok(false)) {
            return Err(refuse(StatusCode::NOT_FOUND, format!("there is no folder {source}")));
        }
        let model = self.base.model().fine_tune(name.clone(), source);
        let model = model.map_err(|error| refuse(StatusCode::BAD_REQUEST, format!("{error:#}")))?;
        Ok(self.base.fine_tuned(model, submission, fine_tune.submission_id.clone(), fine_tune.sources.clone()))
    }

    fn submission_of(&self, fine_tune: &FineTuneSpec) -> Result<Submission, String> {
        let submission = fine_tune.submission(self.base.submission()).map_err(|error| error.to_string())?;
        self.check_reward_model(fine_tune.file.as_ref().and_then(|file| file["reward_repo"].as_str()))?;
        fine_tune.file.iter().try_for_each(|file| self.check_safety_model(file))?;
        ChatModel::check(self.base.model(), &submission.generation_params).map_err(|error| error.to_string())?;
        Ok(submission)
    }

    /// A file may spell each setting as the base's file does, or as the server shows it.
    fn check_safety_model(&self, file: &Value) -> Result<(), String> {
        let bases_file = json!(self.base.submission());
        let differs = |key: &&str| {
            let is_shared = |wanted: &Value| match wanted.as_f64() {
                Some(threshold) => {
                    self.base.sources.get(*key).and_then(Value::as_f64) == Some(f64::from(threshold as f32))
                }
                None => self.base.sources.get(*key) == Some(wanted) || bases_file[key] == *wanted,
            };
            file.get(key).is_some_and(|wanted| !wanted.is_null() && !is_shared(wanted))
        };
        match Submission::SAFETY_KEYS.into_iter().find(differs) {
            Some(key) => {
                Err(format!("{key} is {}, but fine-tunes share the server's safety model, if it has one", file[key]))
            }
            None => Ok(()),
        }
    }

    fn check_reward_model(&self, wanted: Option<&str>) -> Result<(), String> {
        let Some(wanted) = wanted else { return Ok(()) };
        let Some(served) = &self.reward_model else {
            return Err(format!("reward_repo is {wanted}, but fine-tunes share the server's, and it has none"));
        };
        let is_same_folder = fs::canonicalize(wanted).is_ok_and(|path| fs::canonicalize(served).ok() == Some(path));
        // A flag may have put a copy in the place of what the base's file names.
        let is_the_bases = self.base.submission().reward_repo.as_deref() == Some(wanted);
        if wanted == served || is_same_folder || is_the_bases {
            return Ok(());
        }
        Err(format!("reward_repo is {wanted}, but fine-tunes share the server's, which is {served}"))
    }

    async fn turn(&self, name: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut turns = self.turns.lock();
            turns.retain(|_, lock| lock.strong_count() > 0);
            let lock = turns.get(name).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(name.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}

fn taken(field: &str, name: &str) -> ApiError {
    ApiError::invalid(field, format!("is {name}, to which another model or a blend answers"))
}
