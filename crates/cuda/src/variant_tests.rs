//! What NVIDIA's assembler makes of the kernels.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use mkml_model::selftest;
use rayon::prelude::*;

use super::*;
use crate::nvrtc::{Nvrtc, Output};

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "{command:?}: {text}");
    text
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
        let folder = tempfile::tempdir().unwrap();
        let (ptx, cubin) = (folder.path().join("kernel.ptx"), folder.path().join("kernel.cubin"));
        for architecture in [80, 89, 90] {
            let text = nvrtc.compile(variant, architecture, Output::Ptx).unwrap();
            fs::write(&ptx, text.strip_suffix(&[0]).unwrap()).unwrap();
            let report =
                run(Command::new("ptxas").args(["-v", &format!("-arch=sm_{architecture}"), "-o"]).args([&cubin, &ptx]));
            let clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
            assert!(report.contains(clean), "{variant} for sm_{architecture}: {report}");

            let tensor_instruction = match variant.name() {
                "multiply" => "IMMA.16832",
                "attend" => "HMMA.16816",
                _ => continue,
            };
            let sass = run(Command::new("nvdisasm").arg(&cubin));
            let copies: Vec<_> = sass.split_whitespace().filter(|word| word.starts_with("LDGSTS")).collect();
            assert!(!copies.is_empty() && copies.iter().all(|copy| copy.contains(".128")), "{variant}: {copies:?}");
            assert!(sass.contains(tensor_instruction) && sass.contains("LDSM"), "{variant} for sm_{architecture}");
        }
    });
}
