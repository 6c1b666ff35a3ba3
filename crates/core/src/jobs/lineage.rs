//! Whether a PEFT adapter was trained on a base. Many models have one shape, and on the wrong one it would run, badly.

use std::path::Path;

use anyhow::{Result, bail};
use mkml_flywheel::BaseId;
use mkml_loader::{DecoderTensors, NamedBase, Source};

/// What a name says about being the base's.
#[derive(Debug, PartialEq)]
enum Evidence {
    Same,
    /// One of the two is a folder that is not here, and they end alike.
    LastNameOnly,
    Other,
}

/// `stated` is the user's word for the base, in place of the adapter's.
pub(crate) fn check(adapter: &str, named: &NamedBase, stated: Option<&str>, base: &BaseId) -> Result<()> {
    let remedy = format!(
        "If it was trained on the same weights, as in a mirror or a bnb-4bit copy, say so: \
         mkml quantize SOURCE --onto BASE --base {} --out FOLDER",
        base.name
    );
    let Some(name) = stated.or(named.name) else { bail!("{adapter} does not name its base. {remedy}") };
    let revision = named.revision.filter(|_| stated.is_none());

    if let Some(ours) = &base.weights_digest
        && let Some(theirs) = digest_of_folder(name)
    {
        if *ours != theirs {
            bail!("{adapter} is an adapter for another base: the weights in {name} are not those of {base}. {remedy}");
        }
        return Ok(());
    }
    let (name, revision) = repo_of_snapshot(name).unwrap_or((name.into(), revision));
    match compare_names(&name, base) {
        Evidence::Other => bail!("{adapter} is an adapter for another base: {name}, and this base is {base}. {remedy}"),
        Evidence::LastNameOnly if stated.is_none() => {
            tracing::warn!(
                "{adapter} was trained on {name}. Taking that for {base}, by the last part of its name alone"
            );
        }
        Evidence::LastNameOnly => {}
        Evidence::Same => {
            // An adapter for the main branch does not say which commit that was.
            if let Some(revision) = revision.filter(|&revision| revision != "main")
                && !is_at(&name, revision, base)?
            {
                bail!(
                    "{adapter} is an adapter for another base: {name} at {revision}, and this base is {base}. {remedy}"
                );
            }
        }
    }
    Ok(())
}

/// `None` unless it is a folder with a checkpoint that mkml can read.
fn digest_of_folder(name: &str) -> Option<String> {
    if !Path::new(name).is_dir() {
        return None;
    }
    let source = Source::locate(name, None).ok()?;
    Some(DecoderTensors::of(&source).ok()?.digest())
}

/// The repo and commit of a folder in a Hugging Face cache.
fn repo_of_snapshot(path: &str) -> Option<(String, Option<&str>)> {
    let (repo, commit) = path.trim_end_matches('/').rsplit_once("/snapshots/")?;
    let repo = last_name(repo).strip_prefix("models--")?;
    Some((repo.replacen("--", "/", 1), Some(commit)))
}

fn compare_names(name: &str, base: &BaseId) -> Evidence {
    let base_is_a_repo = base.commit.is_some();
    // The hub ignores case.
    if base_is_a_repo && name.eq_ignore_ascii_case(&base.name) {
        return Evidence::Same;
    }
    let is_a_repo = name.split('/').count() == 2 && name.starts_with(char::is_alphanumeric);
    if base_is_a_repo && is_a_repo || !last_name(name).eq_ignore_ascii_case(last_name(&base.name)) {
        return Evidence::Other;
    }
    Evidence::LastNameOnly
}

fn last_name(name: &str) -> &str {
    name.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(name)
}

/// A branch or a tag is looked up on the hub.
fn is_at(repo: &str, revision: &str, base: &BaseId) -> Result<bool> {
    if revision.len() >= 7 && revision.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Ok(base.commit.as_ref().is_some_and(|commit| commit.starts_with(revision)));
    }
    Ok(Source::locate(repo, Some(revision))?.commit() == base.commit.as_deref())
}
