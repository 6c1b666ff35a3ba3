//! What NVIDIA's assembler makes of the kernels.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use mkml_model::selftest;
use rayon::prelude::*;

use super::*;
use crate::nvrtc::{Nvrtc, Output};
use crate::product::TILINGS;

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

struct Assembled {
    folder: tempfile::TempDir,
    report: String,
}

impl Assembled {
    fn new(nvrtc: &Nvrtc, variant: &Variant, architecture: u32) -> Self {
        let (folder, text) = (tempfile::tempdir().unwrap(), nvrtc.compile(variant, architecture, Output::Ptx).unwrap());
        fs::write(folder.path().join("kernel.ptx"), text.strip_suffix(&[0]).unwrap()).unwrap();
        let arguments = ["-v", &format!("-arch=sm_{architecture}"), "-o", "kernel.cubin", "kernel.ptx"];
        Self { report: run(Command::new("ptxas").args(arguments).current_dir(&folder)), folder }
    }

    fn sass(&self) -> String {
        run(Command::new("nvdisasm").arg("kernel.cubin").current_dir(&self.folder))
    }
}

#[test]
#[ignore = "needs NVRTC, ptxas and nvdisasm; scripts/test runs it"]
fn every_variant_assembles_without_spills_and_the_hot_ones_use_tensor_cores() {
    let mut variants = Variant::all(&Shape::mistral_small());
    let others = selftest::shapes()
        .iter()
        .flat_map(Variant::all)
        .chain(crate::bench::variants())
        .chain(crate::encoder::variants())
        .collect::<HashSet<_>>();
    variants.extend(others.into_iter().filter(|variant| !variants.contains(variant)).collect::<Vec<_>>());

    let nvrtc = Nvrtc::find().unwrap();
    variants.par_iter().for_each(|variant| {
        for architecture in [80, 89, 90] {
            let assembled = Assembled::new(&nvrtc, variant, architecture);
            let clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
            assert!(assembled.report.contains(clean), "{variant} for sm_{architecture}: {}", assembled.report);

            let tensor_instruction = match variant.name() {
                "multiply" => "IMMA.16832",
                "attend" => "HMMA.16816",
                _ => continue,
            };
            let sass = assembled.sass();
            let copies: Vec<_> = sass.split_whitespace().filter(|word| word.starts_with("LDGSTS")).collect();
            assert!(!copies.is_empty() && copies.iter().all(|copy| copy.contains(".128")), "{variant}: {copies:?}");
            assert!(sass.contains(tensor_instruction) && sass.contains("LDSM"), "{variant} for sm_{architecture}");
        }
    });
}

/// The instructions of each loop that has an `IMMA`.
fn product_loops(sass: &str) -> Vec<Vec<&str>> {
    let lines: Vec<_> = sass.lines().map(str::trim).collect();
    let body = |(end, line): (usize, &&str)| {
        let label = line.split_once("BRA")?.1.split(['(', ')']).nth(1)?;
        let start = lines[..end].iter().position(|line| line.strip_suffix(':') == Some(label))?;
        Some(lines[start..=end].iter().copied().filter(|line| line.ends_with(';')).collect::<Vec<_>>())
    };
    lines.iter().enumerate().filter_map(body).filter(|body| body.iter().any(|line| line.contains("IMMA"))).collect()
}

/// An A100's tensor core takes 8 cycles over an mma, and the L40S's 16. In 8, its scheduler can issue 7 other
/// instructions, or half as many if all need one 16-lane pipe.
#[test]
#[ignore = "needs NVRTC, ptxas and nvdisasm; scripts/test runs it"]
fn the_tensor_pipe_hides_the_other_instructions_of_the_prefill_loop() {
    let nvrtc = Nvrtc::find().unwrap();
    TILINGS.par_iter().filter(|tiling| tiling.tokens() >= 128).for_each(|tiling| {
        for architecture in [80, 89] {
            let variant = tiling.variant();
            let sass = Assembled::new(&nvrtc, &variant, architecture).sass();
            let others_for_each_mma = |body: &Vec<&str>| {
                body.len() as f32 / body.iter().filter(|line| line.contains("IMMA")).count() as f32 - 1.0
            };
            let ratios: Vec<_> = product_loops(&sass).iter().map(others_for_each_mma).collect();
            println!("{variant} for sm_{architecture}: {ratios:.2?}");
            assert!(ratios.len() == 2 && ratios.iter().all(|&ratio| ratio < 3.5));
        }
    });
}
