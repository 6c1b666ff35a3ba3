//! What NVIDIA's assembler makes of the kernels.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use mkml_flywheel::{Architecture, Role};
use mkml_model::selftest;
use rayon::prelude::*;

use crate::gemm::by_rule;
use crate::nvrtc::{Nvrtc, Output};
use crate::tiling::{BASELINE, Kind, Tiling};
use crate::variant::Variant;

/// Architectures, and the KB of shared memory on their multiprocessors.
const CARDS: [(u32, usize); 4] = [(80, 164), (89, 100), (90, 228), (120, 100)];

pub(super) fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

struct Assembled {
    name: String,
    folder: tempfile::TempDir,
}

impl Assembled {
    /// Fails on a spill, and on any warning, such as that of serialized wgmmas.
    fn new(nvrtc: &Nvrtc, variant: &Variant, architecture: u32) -> Self {
        let target = variant.target(architecture);
        let name = format!("{variant} for sm_{target}");
        let folder = tempfile::tempdir().unwrap();
        let ptx = nvrtc.compile(variant, architecture, Output::Ptx).unwrap();
        fs::write(folder.path().join("kernel.ptx"), ptx.strip_suffix(&[0]).unwrap()).unwrap();
        let arguments = ["-v", "--warning-as-error", &format!("-arch=sm_{target}"), "-o", "kernel.cubin", "kernel.ptx"];
        let report = run(Command::new("ptxas").args(arguments).current_dir(&folder));
        assert!(report.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"), "{name}: {report}");
        assert!(!report.contains("Performance Loss"), "{name}: {report}");
        Self { name, folder }
    }

    fn sass(&self) -> Sass {
        Sass::of(&self.folder.path().join("kernel.cubin"))
    }
}

/// Instructions and labels.
pub(super) struct Sass(pub Vec<String>);

impl Sass {
    pub fn of(cubin: &Path) -> Self {
        let text = run(Command::new("nvdisasm").arg("-c").arg(cubin));
        let without_address = |line: &str| line.split_once("*/").map_or(line, |(_, rest)| rest).trim().to_string();
        let lines = text.lines().map(without_address).filter(|line| line.ends_with(';') || line.starts_with(".L_x_"));
        Self(lines.collect())
    }

    pub fn with(&self, word: &str) -> Vec<&str> {
        self.0.iter().map(String::as_str).filter(|line| line.contains(word)).collect()
    }

    fn target(&self, branch: &str) -> Option<usize> {
        let label = branch.split_once("BRA")?.1.split(['(', ')']).nth(1)?;
        self.0.iter().position(|line| line.strip_suffix(':') == Some(label))
    }

    /// The innermost loops that have `word`. Each is whole: none of its work lies out of line.
    fn loops_with(&self, word: &str) -> Vec<&[String]> {
        let mut loops: Vec<std::ops::RangeInclusive<usize>> = Vec::new();
        for (end, line) in self.0.iter().enumerate() {
            let Some(start) = self.target(line).filter(|&start| start < end) else { continue };
            let is_outer = loops.iter().any(|inner| start <= *inner.end());
            if !is_outer && count(&self.0[start..end], word) > 0 {
                loops.push(start..=end);
            }
        }
        for body in &loops {
            for target in self.0[body.clone()].iter().filter_map(|line| self.target(line)) {
                let end = (target..self.0.len()).find(|&at| self.0[at].contains("BRA")).unwrap();
                let is_detour =
                    !body.contains(&target) && self.target(&self.0[end]).is_some_and(|to| body.contains(&to));
                assert!(!is_detour, "{:#?}", &self.0[target..=end]);
            }
        }
        loops.into_iter().map(|body| &self.0[body]).collect()
    }
}

fn count(lines: &[String], word: &str) -> usize {
    lines.iter().filter(|line| line.contains(word)).count()
}

/// An A100's tensor core takes 8 cycles over an mma, and the L40S's 16. In 8, its scheduler can issue 7 other
/// instructions, or half as many if all need one 16-lane pipe.
fn check_prefill_loop(name: &str, body: &[String], most_others: f32) {
    let mmas = count(body, "IMMA");
    let others = count(body, ";") as f32 / mmas as f32 - 1.0;
    println!("{name}: {others:.2} other instructions for each mma");
    assert!(others <= most_others, "{name}: {others}");
    let barrier = body.iter().position(|line| line.contains("BAR.SYNC")).unwrap();
    let last_copy = body.iter().rposition(|line| line.contains("LDGSTS")).unwrap();
    assert!(count(&body[..last_copy], "IMMA") > 0, "{name}: the copies come before every mma");
    assert!(count(&body[..barrier], "IMMA") >= mmas / 8, "{name}: the barrier is above the mmas");
}

fn check_mma(name: &str, sass: &Sass, tiling: Tiling, architecture: u32) {
    let copies = sass.with("LDGSTS");
    assert!(copies.iter().all(|copy| copy.contains(".128")) && !sass.with("LDSM").is_empty(), "{name}");
    let loops = sass.loops_with("IMMA.16832");
    assert_eq!(loops.len(), 2, "{name}");
    if tiling.tokens() < 128 {
        return;
    }
    if architecture < 90 {
        let is_by_rule = tiling == BASELINE[by_rule(&BASELINE, 1024)];
        loops.iter().for_each(|body| check_prefill_loop(name, body, if is_by_rule { 3.0 } else { 4.0 }));
    }

    // The epilogue has many of the residual's values on their way before it adds to the first.
    let first_add = sass.0.iter().position(|line| line.contains("FADD.FTZ")).unwrap();
    let last_split_load = sass.0[..first_add].iter().rposition(|line| line.contains("STRONG")).unwrap();
    let loads = sass.0[last_split_load..first_add]
        .iter()
        .filter(|line| line.contains("LDG.E.64") && !line.contains("CONSTANT"));
    assert!(loads.count() >= 8, "{name}");
}

fn check_wgmma(name: &str, sass: &Sass, tiling: Tiling) {
    let instruction = format!("IGMMA.64x{}x32.U8.S8", tiling.tokens());
    let loops = sass.loops_with(&instruction);
    assert!(loops.len() == 2 && !sass.with("UTMALDG").is_empty(), "{name}");
    // Each wait leaves a batch running.
    assert!(loops.iter().all(|body| count(body, &instruction) == 8 && count(body, "gsb0, 0x0") == 0), "{name}");
}

#[test]
#[ignore = "needs NVRTC, ptxas and nvdisasm; scripts/test runs it"]
fn every_tiling_assembles_without_spills_and_keeps_the_tensor_cores_fed() {
    let nvrtc = Nvrtc::find().unwrap();
    let of_card =
        |(architecture, kb)| Tiling::all(architecture, kb << 10).into_iter().map(move |it| (it, architecture));
    Vec::from_iter(CARDS.into_iter().flat_map(of_card)).into_par_iter().for_each(|(tiling, architecture)| {
        let assembled = Assembled::new(&nvrtc, &tiling.variant(), architecture);
        if tiling.is_wgmma() {
            check_wgmma(&assembled.name, &assembled.sass(), tiling);
        } else {
            check_mma(&assembled.name, &assembled.sass(), tiling, architecture);
        }
    });
}

#[test]
#[ignore = "needs NVRTC, ptxas and nvdisasm; scripts/test runs it"]
fn the_adapters_variants_assemble_without_spills() {
    let shape = Architecture::mistral_small().shape().clone();
    // The tilings that leave the epilogue the fewest registers, and the narrowest.
    let is_extreme = |tiling: &Tiling| tiling.kind != Kind::Deep && (tiling.tokens() >= 96 || *tiling == BASELINE[0]);
    let mut variants = Vec::new();
    for (architecture, kb) in [CARDS[1], CARDS[2]] {
        let gemms = Tiling::all(architecture, kb << 10).into_iter().filter(is_extreme).map(Tiling::variant);
        let quantizers = [Role::Qkv, Role::Down].map(|role| Variant::quantize(&shape, role));
        variants.extend(gemms.chain(quantizers).map(|variant| (variant.adapting(), architecture)));
    }
    let nvrtc = Nvrtc::find().unwrap();
    variants.par_iter().for_each(|(variant, architecture)| {
        let assembled = Assembled::new(&nvrtc, variant, *architecture);
        assert!(!assembled.sass().with("HMMA.16816.F32.BF16").is_empty(), "{}", assembled.name);
    });
}

#[test]
#[ignore = "needs NVRTC, ptxas and nvdisasm; scripts/test runs it"]
fn every_other_kernel_assembles_without_spills_and_attention_uses_tensor_cores() {
    let mut variants = HashSet::from(crate::quantizer::variants());
    variants.extend(crate::bench::variants());
    let large = Architecture::mistral_small();
    variants.extend(selftest::models().iter().chain([&large]).flat_map(Variant::for_model));
    variants.extend(selftest::models().iter().map(|model| Variant::activate(model.shape())));
    // Wide heads leave attention the fewest registers.
    for layer in selftest::varied_layers(&large) {
        variants.extend(Variant::for_model(&Architecture::uniform(large.shape().clone(), layer)));
    }

    let nvrtc = Nvrtc::find().unwrap();
    let peak = Assembled::new(&nvrtc, &crate::bench::wgmma_variant(), 90).sass();
    assert_eq!(count(peak.loops_with("IGMMA")[0], "gsb0, 0x0"), 0, "the ceiling's loop lets the tensor cores drain");
    variants.par_iter().for_each(|variant| {
        for (architecture, _) in CARDS {
            let assembled = Assembled::new(&nvrtc, variant, architecture);
            if variant.name() == "attend" {
                let sass = assembled.sass();
                let copies = sass.with("LDGSTS");
                assert!(!copies.is_empty() && copies.iter().all(|copy| copy.contains(".128")), "{}", assembled.name);
                assert!(!sass.with("HMMA.16816").is_empty() && !sass.with("LDSM").is_empty(), "{}", assembled.name);
            }
        }
    });
}
