//! The same settings with a changed source are another model, so they get another id.

use mkml_flywheel::Manifest;
use mkml_store::Promotions;

use crate::record::{MAX_ID_BYTES, SourceRole, Sources, changed};
use crate::sources::Names;
use crate::{Record, Registry, Result, Status, Target, digest, fail};

/// `fresh`, pinned to its sources as they are now, under the id of that version.
pub(crate) async fn version_for(registry: &Registry, fresh: &Record, target: &Target) -> Result<Record> {
    let given = registry.read(&fresh.submission_id).await?;
    if given.as_ref().is_some_and(|given| !given.has_settings_of(fresh)) {
        // `enter` refuses it.
        return Ok(fresh.clone());
    }
    let mut pinned = fresh.clone();
    let names = Names::of(fresh, target)?;
    pinned.sources = names.resolve().await;
    let Some(given) = given else { return Ok(pinned) };

    let first = given.version_of.clone().unwrap_or_else(|| given.submission_id.clone());
    let current = registry.read(&registry.current(&first).await?).await?.unwrap_or(given);
    let swap = has_other_reward_model(&current, &names, &pinned.sources).then_some(SourceRole::RewardModel);
    let Some(role) = change_since(registry, &current, &pinned.sources).await?.or(swap) else {
        return keep(registry, current, pinned.sources).await;
    };
    let change = format!("the {} has changed since {} was submitted", role.noun(), current.submission_id);
    let mut number = 1;
    loop {
        let id = version_id(&first, number);
        match registry.read(&id).await? {
            None => {
                tracing::warn!("{change}, so this is a new version, {id}. The earlier one stays as it is");
                // The earlier one keeps the name too, on the servers that they share.
                if let Some(onto) = pinned.onto.as_mut().filter(|_| number > 1) {
                    onto.name = format!("{}-v{number}", onto.name);
                }
                pinned.submission_id = id;
                pinned.version_of = Some(first);
                return Ok(pinned);
            }
            Some(earlier) if is_same(&earlier, &pinned) => {
                tracing::warn!("{change}, back to what {id} was made from, so this is that version");
                return Ok(earlier);
            }
            Some(_) => number += 1,
        }
    }
}

/// Gives a new version of a base the fine-tunes, the names and the room of the last one, if their weights are the same.
pub(crate) async fn inherit(registry: &Registry, fresh: &mut Record) -> Result<()> {
    let Some(last) = predecessor(registry, fresh).await? else { return Ok(()) };
    let has_same_weights = match fresh.recipe {
        Some(_) => fresh.recipe == last.recipe,
        None => fresh.weights.is_some() && fresh.weights == last.weights && fresh.repo() == last.repo(),
    };
    let is_same_model = changed(&last.sources, &fresh.sources).is_none_or(|role| role >= SourceRole::RewardModel);
    if has_same_weights && is_same_model {
        tracing::info!(
            "{} has the weights of {}, and so its fine-tunes and names",
            fresh.submission_id,
            last.submission_id
        );
        if Promotions::read(&registry.folder(last.home())).await?.shares(&fresh.submission_id).is_some() {
            return fail(format!("{} is a promoted name. Choose another --id", fresh.submission_id));
        }
        fresh.home = Some(last.home().into());
        fresh.capacity = last.capacity;
        fresh.fine_tunes = last.fine_tunes;
    } else if !last.fine_tunes.is_empty() {
        tracing::warn!("the fine-tunes of {} stay with it, since they were made for its weights", last.submission_id);
    }
    Ok(())
}

/// The last version of a base's file. A file that differs from a living base's only in its companions is one too.
async fn predecessor(registry: &Registry, fresh: &Record) -> Result<Option<Record>> {
    const COMPANIONS: [&str; 3] = ["reward_repo", "reward_formatter", "draft_repo"];
    let core = |record: &Record| {
        let mut keys = record.submission.as_object().cloned().unwrap_or_default();
        keys.retain(|key, _| !COMPANIONS.contains(&key.as_str()));
        keys
    };
    match &fresh.version_of {
        _ if fresh.is_fine_tune() => Ok(None),
        Some(first) => registry.get(&registry.current(first).await?).await.map(Some),
        None if fresh.weights.is_none() => Ok(None),
        None => {
            let mut bases = registry.all().await?;
            bases.retain(|base| base.capacity.is_some() && !base.is_gone() && base.recipe == fresh.recipe);
            bases.retain(|base| base.submission != fresh.submission && core(base) == core(fresh));
            Ok(bases.into_iter().max_by_key(|base| (base.state() == Status::Deployed, base.fine_tunes.len())))
        }
    }
}

/// Where the record has no pin, the weights tell what they can: their commit, and when they were written.
async fn change_since(registry: &Registry, record: &Record, now: &Sources) -> Result<Option<SourceRole>> {
    let change = changed(&record.sources, now);
    if change.is_some() || now.keys().all(|role| record.sources.contains_key(role)) {
        return Ok(change);
    }
    let Some(manifest) = registry.manifest(record).await? else { return Ok(None) };
    let commit = manifest.source.commit;
    let written = registry.weights(record)?.modified(Manifest::FILE).await?;
    let mut unpinned = now.iter().filter(|(role, _)| !record.sources.contains_key(role));
    let newer = unpinned.find(|&(&role, pin)| {
        (role == SourceRole::Model && pin.commit != commit) || pin.modified.is_some_and(|modified| modified > written)
    });
    Ok(newer.map(|(&role, _)| role))
}

/// A record takes the pins that it lacks only while nothing that was made without them is left.
async fn keep(registry: &Registry, mut record: Record, now: Sources) -> Result<Record> {
    let id = record.submission_id.clone();
    let Some(role) = now.keys().find(|role| !record.sources.contains_key(role)) else { return Ok(record) };
    if record.placement.is_some() || registry.has_weights(&record).await? {
        let noun = role.noun();
        tracing::warn!("{id} does not pin its {noun}, so a change may go unseen. Another --id starts afresh");
        return Ok(record);
    }
    if record.stress.is_some() {
        tracing::warn!("{id} did not pin its {}, so it may have been another when it last served", role.noun());
    }
    record.sources.extend(now);
    registry.note(&id, |stored| stored.sources = record.sources.clone()).await
}

/// A variable can add a reward model, drop one or name one that cannot be read here, and no two pins show that.
fn has_other_reward_model(record: &Record, names: &Names, now: &Sources) -> bool {
    let is_pinned_now = now.contains_key(&SourceRole::RewardModel);
    match record.sources.get(&SourceRole::RewardModel) {
        Some(pin) => !is_pinned_now && names.reward_model.as_ref() != Some(&pin.name),
        None => is_pinned_now && !record.sources.is_empty() && record.submission["reward_repo"].is_null(),
    }
}

fn is_same(earlier: &Record, pinned: &Record) -> bool {
    earlier.has_settings_of(pinned)
        && earlier.sources.keys().eq(pinned.sources.keys())
        && changed(&earlier.sources, &pinned.sources).is_none()
}

fn version_id(first: &str, number: u32) -> String {
    if number == 1 {
        return first.into();
    }
    let id = format!("{first}-v{number}");
    if id.len() <= MAX_ID_BYTES {
        return id;
    }
    // The hash stands for what is cut.
    let end = format!("-{}-v{number}", digest(first, 10));
    format!("{}{end}", first[..MAX_ID_BYTES - end.len()].trim_end_matches('-'))
}
