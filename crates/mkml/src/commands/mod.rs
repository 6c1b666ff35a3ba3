//! The subcommands.

mod adapter_summary;
mod bench;
mod cache;
mod checks;
mod compare;
mod eval;
mod export;
mod generate;
mod generate_all;
mod inspect;
mod leaderboard;
mod lifecycle;
mod promote;
mod quantize;
mod selftest;
mod serve;
mod submit;
mod upload;

use anyhow::Result;
use clap::CommandFactory;

use crate::logging::Style;

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("MKML_COMMIT"), ")");

macro_rules! examples {
    ($($line:literal),+) => {
        concat!("Examples:", $("\n  mkml ", $line),+)
    };
}

/// Quantizes Mistral, Llama, Qwen and SmolLM models, and serves best-of-N replies from them.
#[derive(clap::Parser)]
#[command(name = "mkml", version = VERSION, after_help = examples!(
    "generate HuggingFaceTB/SmolLM2-360M-Instruct --prompt 'Once upon' --best-of 8",
    "serve HuggingFaceTB/SmolLM2-360M-Instruct",
    "submit submission.json"
))]
pub enum Command {
    /// Turn a Hugging Face checkpoint into a flywheel folder
    #[command(after_help = examples!(
        "quantize HuggingFaceTB/SmolLM2-360M-Instruct --out smol",
        "quantize ./checkpoint --profile s0 --out s3://models/mine --tune",
        "quantize ./fine-tune --onto smol --out mine"
    ))]
    Quantize(quantize::Args),
    /// Answer one prompt or a file of conversations, and show every candidate
    #[command(after_help = examples!(
        "generate smol --prompt 'Once upon' --best-of 8 --stop . --seed 1",
        "generate --submission submission.json --conversations chats.jsonl > ranked.jsonl"
    ))]
    Generate(generate::Args),
    /// Answer requests over HTTP
    #[command(after_help = examples!("serve smol --port 8000", "serve s3://models/mine --submission submission.json", "serve smol --lora-modules pirate=./pirate-lora poet=s3://models/poet"))]
    Serve(serve::Args),
    /// Measure latency and throughput, of a model or of any OpenAI-compatible server
    #[command(after_help = examples!("bench smol --batch-sizes 1,2,4 --plot smol.svg", "bench --url http://localhost:8080 --bracket", "bench smol --lora-modules pirate=./pirate-lora --fine-tunes 32 --batch-sizes 8"))]
    Bench(bench::Args),
    /// Measure how far a quantized model is from its checkpoint, and show some of its replies
    #[command(after_help = examples!("eval submission.json --conversations chats.jsonl", "eval smol --reference HuggingFaceTB/SmolLM2-360M-Instruct --text sample.txt"))]
    Eval(eval::Args),
    /// Describe a flywheel folder, and verify its checksums
    #[command(after_help = examples!("inspect smol --json"))]
    Inspect(inspect::Args),
    /// Check a device's kernels against the scalar reference
    #[command(after_help = examples!("selftest", "selftest --device cuda --bench"))]
    Selftest(selftest::Args),
    /// Quantize, evaluate, deploy, check and profile a submission
    #[command(after_help = examples!(
        "submit submission.json",
        "submit fine-tune.json --onto base",
        "submit submission.json --target kubernetes --image mkml:0.2.0 --store s3://models --secret mkml"
    ))]
    Submit(submit::SubmitArgs),
    /// Copy a flywheel folder to S3
    #[command(after_help = examples!("upload smol s3://models/smol"))]
    Upload(upload::Args),
    /// Start a submission, quantizing it first if need be
    #[command(after_help = examples!("deploy submission.json", "deploy submission.json --target kserve --image mkml:0.2.0 --dry-run"))]
    Deploy(submit::DeployArgs),
    /// Give a release of the Helm chart a record, so that it takes fine-tunes and promotions
    #[command(after_help = examples!("register chat --namespace chat --store s3://my-bucket/mkml"))]
    Register(submit::RegisterArgs),
    /// Wait until a submission is ready on its cluster
    #[command(after_help = examples!("wait submission.json --timeout 600"))]
    Wait(submit::WaitArgs),
    /// Check that a service answers a few requests in time
    #[command(after_help = examples!("stress submission.json", "stress --url http://localhost:8080"))]
    Stress(checks::StressCommand),
    /// Measure a submission's throughput at a latency of 3.7 s
    #[command(after_help = examples!("profile submission.json"))]
    Profile(checks::ProfileCommand),
    /// Measure the share of replies that are family-friendly
    #[command(after_help = examples!("score submission.json --classifier unitary/toxic-bert --unsafe-labels toxic,obscene --replies 5000"))]
    Score(checks::ScoreCommand),
    /// Compare submissions or settings by a reward model, on the same conversations and seeds
    #[command(after_help = examples!(
        "compare old.json new.json --conversations chats.jsonl",
        "compare submission.json --vary temperature=0.7,1 --plot curve.svg"
    ))]
    Compare(compare::Args),
    /// Point a stable name at a submission, on every replica and with no restart
    #[command(after_help = examples!("promote pirate.json --as prod --share 0.1", "promote pirate.json --as prod"))]
    Promote(promote::PromoteArgs),
    /// Undo the last change of a name
    #[command(after_help = examples!("rollback prod"))]
    Rollback(promote::RollbackArgs),
    /// Write the votes as pairs of a chosen and a rejected reply
    #[command(after_help = examples!("export --format dpo > pairs.jsonl"))]
    Export(export::Args),
    /// Rate submissions by their users' pairwise preferences
    #[command(after_help = examples!("leaderboard", "leaderboard battles.csv --anchor baseline --anchor-rating 1300 --csv"))]
    Leaderboard(leaderboard::Args),
    /// List the submissions, or show one's record
    #[command(after_help = examples!("status", "status submission.json --json"))]
    Status(lifecycle::StatusArgs),
    /// Keep submissions from being deactivated or torn down
    #[command(after_help = examples!("protect baseline", "protect --off baseline"))]
    Protect(lifecycle::ProtectArgs),
    /// Scale submissions to zero, and keep their weights
    #[command(after_help = examples!("deactivate baseline", "deactivate --underperforming battles.csv --anchor baseline --below 980 --yes"))]
    Deactivate(lifecycle::DeactivateArgs),
    /// Remove submissions from their cluster, and delete their weights
    #[command(after_help = examples!("teardown submission.json"))]
    Teardown(lifecycle::TeardownArgs),
    /// List or prune the quantized models, copies and kernels in MKML_CACHE
    #[command(subcommand, after_help = examples!("cache list", "cache prune --older-than 7d --dry-run"))]
    Cache(cache::Command),
    /// Print a shell's completion script
    #[command(after_help = examples!("completions bash > ~/.local/share/bash-completion/completions/mkml"))]
    Completions {
        /// The shell that it is for
        shell: clap_complete::Shell,
    },
}

impl Command {
    pub fn log_style(&self) -> Style {
        match self {
            Self::Serve(args) if args.log_format == "json" => Style::Json,
            // A line for each request would bury the results.
            Self::Bench(_) => Style::TextWithoutRequests,
            _ => Style::Text,
        }
    }

    pub fn run(self) -> Result<()> {
        match self {
            Self::Quantize(args) => quantize::run(args),
            Self::Generate(args) => generate::run(args),
            Self::Serve(args) => serve::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Eval(args) => eval::run(args),
            Self::Inspect(args) => inspect::run(args),
            Self::Selftest(args) => selftest::run(args),
            Self::Submit(args) => submit::submit(args),
            Self::Upload(args) => upload::run(args),
            Self::Deploy(args) => submit::deploy(args),
            Self::Register(args) => submit::register(args),
            Self::Wait(args) => submit::wait(args),
            Self::Stress(args) => checks::stress(args),
            Self::Profile(args) => checks::profile(args),
            Self::Score(args) => checks::score(args),
            Self::Compare(args) => compare::run(args),
            Self::Promote(args) => promote::promote(args),
            Self::Rollback(args) => promote::rollback(args),
            Self::Export(args) => export::run(args),
            Self::Leaderboard(args) => leaderboard::run(args),
            Self::Status(args) => lifecycle::status(args),
            Self::Protect(args) => lifecycle::protect(args),
            Self::Deactivate(args) => lifecycle::deactivate(args),
            Self::Teardown(args) => lifecycle::teardown(args),
            Self::Cache(command) => cache::run(command),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "mkml", &mut script);
                crate::output::print(String::from_utf8(script)?)
            }
        }
    }
}
