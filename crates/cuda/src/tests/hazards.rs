//! Looks for registers that are touched while a `wgmma` still uses them.
//!
//! ptxas before 13.3 can give a register to another value too soon, and the sums are then wrong in silence. Each NVRTC
//! has a ptxas of its own inside, so the cubins of each are searched.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;
use std::process::Command;
use std::{env, fs, thread};

use rayon::prelude::*;

use super::sass::{Sass, run};
use crate::nvrtc::{Nvrtc, Output};
use crate::tiling::Tiling;

/// The values of `GPUSIM_NVRTC`, and their versions: the last of 12, the first of 13, and the newest.
const COMPILERS: [(&str, &str); 3] = [("12", "12.9"), ("13.0", "13.0"), ("13", "13.5")];
const EXPECTED_VERSION: &str = "HAZARDS_NVRTC_VERSION";

struct Instruction<'a> {
    is_conditional: bool,
    opcode: &'a str,
    operands: Vec<&'a str>,
}

impl<'a> Instruction<'a> {
    fn parse(line: &'a str) -> Self {
        let is_conditional = line.starts_with('@');
        let mut words = line.split([' ', ',', ';']).filter(|word| !word.is_empty()).skip(is_conditional.into());
        Self { is_conditional, opcode: words.next().unwrap(), operands: words.collect() }
    }

    fn is_one_of(&self, opcodes: &[&str]) -> bool {
        opcodes.iter().any(|opcode| self.opcode.starts_with(opcode))
    }

    /// The first register of every operand, within an address too.
    fn registers(&self) -> impl Iterator<Item = u32> {
        let words = self.operands.iter().flat_map(|operand| operand.split(|c: char| !c.is_alphanumeric()));
        words.filter_map(|word| word.strip_prefix('R')?.parse().ok())
    }

    fn written(&self) -> Range<u32> {
        // A predicate may come before the destination, as in a shuffle. Comparisons write only predicates.
        let first = self.operands.iter().take(2).find(|operand| !operand.starts_with('P'));
        let first = first.filter(|_| !self.is_one_of(&["WARPSYNC", "NANOSLEEP", "BAR", "BRX", "R2P"]));
        let Some(first) = first.and_then(|operand| operand.strip_prefix('R')?.parse().ok()) else { return 0..0 };
        let is_pair = self.opcode.contains(".64") || self.opcode.contains("WIDE") || self.opcode == "CS2R";
        first..first + if self.opcode.contains(".128") { 4 } else { 1 + u32::from(is_pair) }
    }
}

/// The registers of the `wgmma`s that one wait retires.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Group {
    weights: BTreeSet<u32>,
    sums: BTreeSet<u32>,
}

/// A place in the code, and what is in flight on one path to it. The last group is still open.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Visit {
    line: usize,
    groups: Vec<Group>,
}

/// Follows every path, and returns the instructions that write a running `wgmma`'s weights or touch its sums.
fn hazards(Sass(lines): &Sass) -> BTreeSet<&str> {
    const MOST_GROUPS: usize = 5;
    let mut found = BTreeSet::new();
    let mut seen = HashSet::new();
    let mut pending = vec![Visit { line: 0, groups: vec![Group::default()] }];
    while let Some(visit) = pending.pop() {
        if visit.line == lines.len() || !seen.insert(visit.clone()) {
            continue;
        }
        let Visit { line, mut groups } = visit;
        let instruction = Instruction::parse(&lines[line]);
        let mut kept_groups = MOST_GROUPS;
        if let Some(shape) = instruction.opcode.strip_prefix("IGMMA.64x") {
            let tokens: u32 = shape.split('x').next().unwrap().parse().unwrap();
            let registers = Vec::from_iter(instruction.registers());
            let open = groups.last_mut().unwrap();
            open.sums.extend(registers[0]..registers[0] + tokens / 2);
            open.weights.extend(registers[1]..registers[1] + 4);
            groups.extend(instruction.operands.contains(&"gsb0").then(Group::default));
        } else if instruction.is_one_of(&["WARPGROUP.DEPBAR"]) {
            kept_groups = 1 + usize::from_str_radix(&instruction.operands[1][2..], 16).unwrap();
        } else {
            let clashes = |group: &Group| {
                instruction.written().any(|register| group.weights.contains(&register))
                    || instruction.written().chain(instruction.registers()).any(|it| group.sums.contains(&it))
            };
            found.extend(groups.iter().any(clashes).then_some(lines[line].as_str()));
        }
        groups.drain(..groups.len().saturating_sub(kept_groups));
        pending.extend(successors(lines, line, &instruction).map(|line| Visit { line, groups: groups.clone() }));
    }
    let is_reached = |line| seen.iter().any(|visit| visit.line == line);
    assert!((0..lines.len()).all(|line| !lines[line].contains("IGMMA") || is_reached(line)), "a path was missed");
    found
}

fn successors(lines: &[String], line: usize, instruction: &Instruction) -> impl Iterator<Item = usize> {
    let is_branch = instruction.is_one_of(&["BRA", "BRX"]);
    let labels = lines[line].split(|c: char| !c.is_alphanumeric() && !"._".contains(c)).filter(move |_| is_branch);
    let targets = labels.filter_map(|label| lines.iter().position(|line| line.strip_suffix(':') == Some(label)));
    let always_leaves =
        instruction.is_one_of(&["EXIT", "BRX"]) || instruction.is_one_of(&["BRA"]) && instruction.operands.len() == 1;
    targets.chain((instruction.is_conditional || !always_leaves).then_some(line + 1))
}

#[test]
fn a_register_that_is_reused_too_soon_is_found_on_the_way_round_a_loop() {
    let code = |first: &str| {
        let lines = [
            ".L_x_1:",
            first,
            "IGMMA.64x8x32.U8.S8 R24, R4, gdesc[UR4], R24, gsb0 ;",
            "WARPGROUP.DEPBAR.LE gsb0, 0x1 ;",
            "LDS.64 R8, [R2] ;",
            "IGMMA.64x8x32.U8.S8 R24, R8, gdesc[UR4], R24, gsb0 ;",
            "WARPGROUP.DEPBAR.LE gsb0, 0x1 ;",
            "@P0 BRA `(.L_x_1) ;",
            "WARPGROUP.DEPBAR.LE gsb0, 0x0 ;",
            "STG.E desc[UR8][R2.64], R25 ;",
            "EXIT ;",
        ];
        Sass(lines.map(String::from).into())
    };
    for harmless in ["LDS.128 R4, [R2] ;", "IADD3 R3, R9, 0x1, RZ ;", "ISETP.NE.AND P0, PT, R9, RZ, PT ;"] {
        assert_eq!(hazards(&code(harmless)), BTreeSet::new());
    }
    for harmful in ["LDS.64 R7, [R2] ;", "SHFL.IDX PT, R11, R3, RZ, 0x1f ;", "STS [R2], R27 ;"] {
        assert_eq!(hazards(&code(harmful)), BTreeSet::from([harmful]));
    }
}

#[test]
#[ignore = "needs NVRTC and nvdisasm; scripts/test runs it"]
fn no_nvrtc_reuses_a_register_that_a_wgmma_is_still_reading() {
    let Ok(version) = env::var(EXPECTED_VERSION) else {
        // NVRTC finds its other library on the library path, so each version gets a process.
        for (choice, version) in COMPILERS {
            let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/with-gpusim"));
            command.arg(env::current_exe().unwrap()).args(["--ignored", "--exact", thread::current().name().unwrap()]);
            command.env("LD_LIBRARY_PATH", "").env("GPUSIM_NVRTC", choice).env(EXPECTED_VERSION, version);
            assert!(run(&mut command).contains("ok. 1 passed"));
        }
        return;
    };
    let nvrtc = Nvrtc::find().unwrap();
    assert_eq!(nvrtc.version, version);
    let tilings = Tiling::all(90, 228 << 10).into_iter().filter(|tiling| tiling.is_wgmma());
    let variants = Vec::from_iter(tilings.flat_map(|tiling| [tiling.variant(), tiling.adapting_variant()]));
    variants.par_iter().with_max_len(1).for_each(|variant| {
        let cubin = tempfile::NamedTempFile::new().unwrap();
        fs::write(&cubin, nvrtc.compile(variant, 90, Output::Cubin).unwrap()).unwrap();
        let sass = Sass::of(cubin.path());
        assert!(!sass.with("IGMMA").is_empty(), "{variant}");
        assert_eq!(hazards(&sass), BTreeSet::new(), "{variant} by NVRTC {version}");
    });
}
