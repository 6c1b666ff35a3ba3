use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mkml_core::SelfTest;
use mkml_cuda::bench::{self, Ceilings, Floor, Timing};
use mkml_cuda::{Dropped, Gpu};
use mkml_flywheel::{Architecture, Profile};
use mkml_model::selftest::{Check, Depth};
use mkml_quantizer::{expects_second_pass, four_bit_rows};
use serde::Serialize;

use crate::flags::BackendArgs;
use crate::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// Also time each GPU kernel, as a share of the card's measured bandwidth or int8 rate
    #[arg(long)]
    bench: bool,
    /// The folder or repo whose config.json gives the shape to time [default: Mistral-Small-24B]
    #[arg(long, requires = "bench")]
    shape: Option<String>,
    /// Check on fewer inputs, for runs under a sanitizer
    #[arg(long)]
    quick: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    backend: BackendArgs,
}

#[derive(Serialize)]
struct Report {
    device: String,
    checks: Vec<Outcome>,
    /// The optimizations that have failed on this kind of card, here or at an earlier start. The checks leave them out.
    dropped: Vec<Dropped>,
    #[serde(flatten)]
    speed: Option<Speed>,
}

#[derive(Serialize)]
struct Outcome {
    shape: String,
    name: String,
    error: f32,
    tolerance: f32,
    passed: bool,
}

#[derive(Serialize)]
struct Speed {
    ceilings: Ceilings,
    q4_floor: Floor,
    s0_floor: Floor,
    timings: Vec<Timing>,
}

pub fn run(args: Args) -> Result<()> {
    let backend = args.backend.choose()?;
    let gpu_to_time =
        args.bench.then(|| backend.gpu().context("--bench times GPU kernels, and needs --device cuda")).transpose()?;
    let mut report = Report::of(SelfTest::run(&backend, if args.quick { Depth::Quick } else { Depth::Thorough })?);
    let failed = report.failed();
    if let Some(gpu) = gpu_to_time.filter(|_| failed == 0) {
        let model = args.shape.map(|name| mkml_core::architecture_of(&name, &Default::default())).transpose()?;
        let model = model.map_or_else(Architecture::mistral_small, |(_, architecture)| architecture);
        report.speed = Some(backend.falling_back(None, || Speed::measure(gpu, &model))?);
    }
    report.dropped = backend.gpu().map(|gpu| gpu.dropped()).unwrap_or_default();
    args.format.print(&report, &report)?;
    ensure!(failed == 0, "{failed} checks failed. Do not serve from this device, and report the output above");
    ensure!(report.dropped.is_empty(), "an optimization failed. Servers do without it. Report the output above");
    Ok(())
}

impl Speed {
    fn measure(gpu: &Arc<Gpu>, model: &Architecture) -> Result<Self> {
        let shape = model.shape();
        let ceilings = Ceilings::measure(gpu)?;
        let narrow_rows = |profile| move |role| four_bit_rows(shape, profile, role);
        let [q4_floor, s0_floor] = [Profile::Q4, Profile::S0].map(|profile| {
            ceilings.floor(shape, narrow_rows(profile), |id| 1 + usize::from(expects_second_pass(shape, profile, id)))
        });
        let timings = bench::kernels(gpu, model, ceilings, narrow_rows(Profile::Q4))?;
        Ok(Self { ceilings, q4_floor, s0_floor, timings })
    }
}

impl Report {
    fn of(test: SelfTest) -> Self {
        let outcome = |(shape, check): (String, Check)| Outcome {
            shape,
            passed: check.passed(),
            name: check.name,
            error: check.error,
            tolerance: check.tolerance,
        };
        Self {
            device: test.device,
            checks: test.checks.into_iter().map(outcome).collect(),
            dropped: Vec::new(),
            speed: None,
        }
    }

    fn failed(&self) -> usize {
        self.checks.iter().filter(|check| !check.passed).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.device)?;
        for checks in self.checks.chunk_by(|a, b| a.shape == b.shape) {
            writeln!(f, "\n{}", checks[0].shape)?;
            for Outcome { name, error, tolerance, passed, .. } in checks {
                let verdict = if *passed { "ok" } else { "FAILED" };
                writeln!(f, "  {verdict:6} {name:72} error {error:.1e}, at most {tolerance:.0e}")?;
            }
        }
        write!(f, "\n{} checks, {} failed", self.checks.len(), self.failed())?;
        for Dropped { optimization, reason } in &self.dropped {
            write!(f, "\n{} was dropped, since it failed in {reason}", optimization.name())?;
        }
        self.speed.as_ref().map_or(Ok(()), |speed| write!(f, "\n\n{speed}"))
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Ceilings { bytes_per_second, int8_operations_per_second } = self.ceilings;
        writeln!(
            f,
            "Measured ceilings: {:.0} GB/s, {:.0} int8 TOP/s",
            bytes_per_second / 1e9,
            int8_operations_per_second / 1e12
        )?;
        for (profile, Floor { latency_seconds, requests_per_second }) in
            [("q4", &self.q4_floor), ("s0", &self.s0_floor)]
        {
            writeln!(
                f,
                "Floor for {profile} (arithmetic; 1,024 in, best of 8, 64 out): {latency_seconds:.3} s, \
                 and at most {requests_per_second:.2} requests/s"
            )?;
        }
        write!(f, "\n{:28} {:>5} {:>10}  share of ceiling", "kernel", "rows", "µs")?;
        self.timings.iter().try_for_each(|Timing { kernel, rows, microseconds, bound, share_of_ceiling }| {
            write!(f, "\n{kernel:28} {rows:5} {microseconds:10.1}  {:3.0}% of {bound}", 100.0 * share_of_ceiling)
        })
    }
}
