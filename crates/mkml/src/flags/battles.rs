//! The flags for battles between a server's fine-tunes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use mkml_core::folders;
use mkml_server::Arena;
use mkml_store::Store;

use crate::submissions::{StoreArgs, seconds};

#[derive(clap::Args)]
#[command(next_help_heading = "Battles")]
pub struct BattleArgs {
    /// Append each vote to this file, or keep the votes in this folder/ or under this s3:// prefix [default: in --store]
    #[arg(long, env = "MKML_BATTLE_LOG", value_name = "FILE")]
    battle_log: Option<PathBuf>,
    /// Also keep each battle's conversation and replies there, for `mkml export`
    #[arg(long, env = "MKML_BATTLE_LOG_TEXT", value_parser = BoolishValueParser::new())]
    battle_log_text: bool,
    /// How long a battle takes a vote
    #[arg(long, env = "MKML_BATTLE_LIFETIME", value_name = "SECONDS", default_value = "3600", value_parser = seconds)]
    battle_lifetime: Duration,
    /// What replicas seal battles' ids with [default: a key beside the votes, or for a file in the cache]
    #[arg(long, env = "MKML_BATTLE_SECRET", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    battle_secret: Option<String>,
    #[command(flatten)]
    store: StoreArgs,
}

impl BattleArgs {
    pub fn has_log(&self) -> bool {
        self.battle_log.is_some()
    }

    /// The inner error says why this server can hold no battles, which need not keep it from serving.
    pub fn arena(&self) -> Result<Result<Arena, String>> {
        let arena = match &self.battle_log {
            Some(place) => Ok(self.arena_at(place).context("--battle-log")?),
            None => self.usual_place().map(|store| Arena::in_store(store, self.battle_lifetime)).map_err(|cause| {
                format!(
                    "this server holds no battles, since it could not keep their votes: {cause:#}. Give --battle-log"
                )
            }),
        };
        Ok(arena.map(|mut arena| {
            arena.keeps_text = self.battle_log_text;
            self.battle_secret.iter().fold(arena, |arena, secret| arena.with_secret(secret))
        }))
    }

    fn arena_at(&self, place: &Path) -> Result<Arena> {
        Ok(match Store::open(place)? {
            Store::Folder(file) if !file.is_dir() && !place.to_string_lossy().ends_with('/') => {
                Arena::in_file(&file, Store::Folder(folders::cache()?.join("battles")), self.battle_lifetime)?
            }
            store => Arena::in_store(store, self.battle_lifetime),
        })
    }

    fn usual_place(&self) -> Result<Store> {
        // As in a container, whose home folder is its cache.
        let is_passing = !self.store.is_given() && folders::store()?.starts_with(folders::cache()?);
        ensure!(!is_passing, "its store would be inside its cache");
        Ok(self.store.open()?.votes_without_a_record())
    }
}
