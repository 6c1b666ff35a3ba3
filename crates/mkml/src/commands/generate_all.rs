//! `generate --conversations`. Each line also goes to a journal in the cache, which a rerun prints and goes on from.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};
use mkml_chat::{Conversation, overridden};
use mkml_core::{ChatModel, ChatTurn, Error, PreparedTurn, Ranked, folders};
use mkml_loader::Source;
use mkml_pipeline::Conversations;
use mkml_profiler::Recording;
use mkml_store::Store;
use serde::Serialize;
use serde_json::{Value, json};

use crate::output::progress;
use crate::runtime::block_on;

/// All that decides a run's lines, but for its conversations. Only a run with the same one resumes another.
pub struct Fingerprint(DefaultHasher);

impl Fingerprint {
    /// A folder or a prefix counts with its files' sizes and times, and a hub repo with its commit.
    pub fn of<'a>(settings: &impl Serialize, sources: impl Iterator<Item = &'a String>) -> Result<Self> {
        let mut hasher = DefaultHasher::new();
        serde_json::to_string(settings)?.hash(&mut hasher);
        for source in sources {
            source.hash(&mut hasher);
            let Some(mut files) = block_on(Store::open(source.as_ref())?.files())? else {
                Source::locate(source, None).map(|repo| repo.commit().map(String::from)).ok().hash(&mut hasher);
                continue;
            };
            files.sort_by(|a, b| a.name.cmp(&b.name));
            format!("{files:?}").hash(&mut hasher);
        }
        Ok(Self(hasher))
    }
}

pub async fn run(
    chat: ChatModel,
    conversations: &Conversations,
    seed: Option<u64>,
    Fingerprint(mut hasher): Fingerprint,
) -> Result<()> {
    Recording::hash(conversations).hash(&mut hasher);
    let mut journal =
        Journal::open(folders::cache()?.join(folders::GENERATIONS).join(format!("{:016x}.jsonl", hasher.finish())))?;
    let count = conversations.count();
    if journal.lines > 0 {
        tracing::info!("{} of {count} conversations were answered before", journal.lines);
    }
    let bar = progress("generating", count).with_position(journal.lines as u64);
    let limits = chat.model().engine().limits();
    // Twice what runs at once, so that a slow reply at the head leaves no rows empty.
    let in_flight =
        (2 * limits.candidates / chat.submission().generation_params.best_of).clamp(1, limits.queued_requests);
    let answer =
        |index: usize| line(&chat, index, conversations.body(index), seed.map(|seed| seed.wrapping_add(index as u64)));
    let mut lines = stream::iter(journal.lines..count).map(answer).buffered(in_flight);
    while let Some(line) = lines.next().await {
        journal.add(&line?)?;
        bar.inc(1);
    }
    fs::remove_file(&journal.path)?;
    ensure!(
        journal.refused == 0,
        "{} of {count} conversations were refused. Their lines have an error",
        journal.refused
    );
    Ok(())
}

/// One conversation that cannot be answered does not end the run.
async fn line(chat: &ChatModel, index: usize, body: Value, seed: Option<u64>) -> Result<Value> {
    let turn = match prepare(chat, &body, seed) {
        Ok(turn) => turn,
        Err(refusal) => return Ok(json!({ "conversation": index + 1, "error": refusal.to_string() })),
    };
    let (model_input, truncated) = (turn.prompt.as_str().to_owned(), turn.is_truncated);
    let answer = chat.run(turn, |_| Ok::<_, Error>(())).await.with_context(|| format!("conversation {}", index + 1))?;
    let candidate = |Ranked { score, reply }: &Ranked| json!({ "text": reply.text, "score": score, "finish_reason": reply.finish.name() });
    Ok(json!({
        "conversation": index + 1,
        "model_output": answer.candidates[0].reply.text,
        "model_input": model_input,
        "truncated": truncated,
        "candidates": Value::from_iter(answer.candidates.iter().map(candidate)),
    }))
}

/// A conversation's own settings and seed win, as in `/chat`.
fn prepare(chat: &ChatModel, body: &Value, seed: Option<u64>) -> Result<PreparedTurn> {
    let changes = |key: &str| body[key].as_object().cloned().unwrap_or_default();
    let defaults = chat.submission();
    let formatter = overridden(&defaults.formatter, changes("formatter"), "formatter")?;
    formatter.check("formatter")?;
    formatter.check_slips("formatter", &defaults.formatter)?;
    let turn = ChatTurn {
        conversation: Conversation::read(body)?,
        params: overridden(&defaults.generation_params, changes("generation_params"), "generation_params")?,
        formatter,
        seed: own_seed(&body["seed"])?.or(seed),
        cache_salt: Default::default(),
    };
    Ok(chat.prepare(&turn)?)
}

/// -1 is as none.
fn own_seed(seed: &Value) -> Result<Option<u64>> {
    let fixed = || seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)).context("seed must be a 64-bit integer");
    (!seed.is_null() && *seed != -1).then(fixed).transpose()
}

struct Journal {
    path: PathBuf,
    file: File,
    lines: usize,
    refused: usize,
}

impl Journal {
    /// Prints the lines that it has.
    fn open(path: PathBuf) -> Result<Self> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options().read(true).append(true).create(true).open(&path);
        let file = file.with_context(|| format!("cannot open {}", path.display()))?;
        file.try_lock().context("another run is answering the same conversations in the same way")?;
        let mut reader = BufReader::new(file.try_clone()?);
        let mut journal = Self { path, file, lines: 0, refused: 0 };
        let mut whole_bytes = 0;
        let mut text = Vec::new();
        while reader.read_until(b'\n', &mut text)? > 0 && text.ends_with(b"\n") {
            let Ok(line) = serde_json::from_slice(&text) else { break };
            journal.print(&line)?;
            whole_bytes += std::mem::take(&mut text).len() as u64;
        }
        // An interruption may have left half a line.
        journal.file.set_len(whole_bytes)?;
        Ok(journal)
    }

    fn add(&mut self, line: &Value) -> Result<()> {
        let written = self.file.write_all(format!("{line}\n").as_bytes());
        written.with_context(|| format!("cannot write {}", self.path.display()))?;
        self.print(line)
    }

    /// A reader that has left ends the run, and the journal stays.
    fn print(&mut self, line: &Value) -> Result<()> {
        self.lines += 1;
        self.refused += usize::from(line.get("error").is_some());
        writeln!(io::stdout(), "{line}").context("cannot write the output")
    }
}
