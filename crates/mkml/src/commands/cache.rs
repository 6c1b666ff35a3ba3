//! `cache list` and `cache prune`.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use mkml_core::cache::{Entry, Survey};
use mkml_store::Store;
use serde::Serialize;

use crate::output::Format;
use crate::runtime::block_on;
use crate::submissions::StoreArgs;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each entry with its size, its last use and who needs it
    List(Common),
    /// Remove the entries that no running process and no record in --store needs
    Prune {
        /// Only those that have not been used for this long, such as 7d or 12h
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        older_than: Option<Duration>,
        /// Show what would go, and remove nothing
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
pub struct Common {
    #[command(flatten)]
    store: StoreArgs,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Row {
    kind: String,
    path: PathBuf,
    bytes: u64,
    last_used: String,
    in_use: bool,
    /// The ids of the records that name it.
    needed_by: Vec<String>,
}

impl Row {
    fn line(&self) -> String {
        let Self { kind, path, last_used, .. } = self;
        let size = ByteSize(self.bytes).display().si().to_string();
        let users =
            Vec::from_iter(self.in_use.then(|| "a running process".into()).into_iter().chain(self.needed_by.clone()));
        let users = if users.is_empty() { String::new() } else { format!("  needed by {}", users.join(", ")) };
        format!("{kind:10} {size:>9}  {last_used}  {}{users}\n", path.display())
    }
}

impl Common {
    /// A mistyped folder would pass for a store with no records.
    fn check_store(&self) -> Result<()> {
        if let Store::Folder(folder) = self.store.open()?.root()
            && self.store.is_given()
        {
            ensure!(folder.is_dir(), "there is no store at {}. Create that folder if none is meant", folder.display());
        }
        Ok(())
    }

    fn rows<'a>(&self, survey: &'a Survey) -> Result<Vec<(&'a Entry, Row)>> {
        let needs = block_on(mkml_pipeline::local_paths(&self.store.open()?));
        let needs = needs.context("cannot tell what the records need")?;
        let row = |entry: &Entry| {
            let folder = fs::canonicalize(&entry.path).unwrap_or_else(|_| entry.path.clone());
            let mut needed_by =
                Vec::from_iter(needs.iter().filter(|(path, _)| path.starts_with(&folder)).map(|(_, id)| id.clone()));
            needed_by.dedup();
            Row {
                kind: format!("{:?}", entry.kind).to_lowercase(),
                path: entry.path.clone(),
                bytes: entry.bytes,
                last_used: humantime::format_rfc3339_seconds(entry.last_used).to_string(),
                in_use: entry.is_in_use,
                needed_by,
            }
        };
        Ok(survey.entries.iter().map(|entry| (entry, row(entry))).collect())
    }

    fn print(&self, rows: &[Row], verdict: &str) -> Result<()> {
        let total = ByteSize(rows.iter().map(|row| row.bytes).sum()).display().si();
        self.format.print(&rows, format!("{}{total} {verdict}", String::from_iter(rows.iter().map(Row::line))))
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::List(common) => {
            let rows = Vec::from_iter(common.rows(&Survey::for_listing()?)?.into_iter().map(|(_, row)| row));
            common.print(&rows, &format!("in {}", mkml_core::folders::cache()?.display()))
        }
        Command::Prune { older_than, dry_run, common } => {
            common.check_store()?;
            let survey = if dry_run { Survey::for_listing()? } else { Survey::for_pruning()? };
            let mut removed = Vec::new();
            for (entry, row) in common.rows(&survey)? {
                let is_old = older_than.is_none_or(|age| entry.last_used.elapsed().is_ok_and(|idle| idle >= age));
                if is_old && !row.in_use && row.needed_by.is_empty() && (dry_run || survey.remove(entry)?) {
                    removed.push(row);
                }
            }
            common.print(&removed, if dry_run { "would be removed" } else { "removed" })
        }
    }
}
