//! Whatever both Rust and CUDA define must agree.

use std::mem::offset_of;

use mkml_flywheel::second_pass::{HEADROOM, OVERSHOOT};
use mkml_kernels::Source;
use mkml_model::encode::FEEDBACK_COLUMNS;
use mkml_model::{
    AdapterRun, BLOCK_TOKENS, Epilogue, LogitBias, MAX_TOP_LOGPROBS, Pairs, Penalties, Row, Sample, SampleParams, Span,
    TokenLogprob, Update,
};

use crate::adapters::{Expand, Operands, PIECE_TOKENS, Shrink};
use crate::attention::LayerConstants;
use crate::exchange::{List, Lists};
use crate::gemm::arguments::{GemmArguments, TensorMaps};
use crate::gemm::input::{Quantized, SUMMARY_BYTES};
use crate::kv_splits::KvSplit;
use crate::nvrtc::{Nvrtc, Output};
use crate::prefetch::Prefetch;
use crate::quantizer::Rows;
use crate::tiling::Tiling;
use crate::variant::Variant;

/// C++ that asserts a struct's size, and each field's place and size. Rust refuses it if a field is left out.
macro_rules! same_layout {
    ($ours:ident as $theirs:literal { $($field:ident),* }) => {{
        let zeroed: $ours = bytemuck::Zeroable::zeroed();
        let $ours { $($field),* } = zeroed;
        let mut text = equal(&format!("sizeof({})", $theirs), size_of::<$ours>());
        $(
            let name = stringify!($field);
            text += &equal(&format!("OFFSET({}, {name})", $theirs), offset_of!($ours, $field));
            text += &equal(&format!("sizeof({}::{name})", $theirs), size_of_val(&$field));
        )*
        text
    }};
}

fn equal(theirs: &str, ours: usize) -> String {
    format!("static_assert({theirs} == {ours}ull, \"{theirs} is {ours} in Rust\");\n")
}

fn compile(assertions: &str) -> mkml_model::Result<Vec<u8>> {
    let wgmma = Tiling::all(90, 228 << 10).into_iter().find(|tiling| tiling.is_wgmma()).unwrap().variant();
    let preamble = "#include \"floats.cuh\"\n#include \"prefetch.cuh\"\n#define COLUMNS 64\n#include \"shrink.cuh\"\n#define OFFSET(type, field) u64(__INTADDR__(&((type*)0)->field))\n";
    let text = [wgmma.source.text, preamble, assertions].concat().leak();
    let mut probe: Variant = wgmma;
    probe.source = Source { file: "layout.cu", text };
    Nvrtc::find().unwrap().compile(&probe, 90, Output::Ptx)
}

#[test]
#[ignore = "needs NVRTC; scripts/test runs it"]
fn structs_and_constants_are_the_same_in_rust_and_cuda() {
    let assertions = [
        same_layout!(Span as "Span" { start, end }),
        same_layout!(Row as "Row" { token, position, slot, tail }),
        same_layout!(KvSplit as "KvSplit" { queries, keys, table, first_position, partial, new_row }),
        same_layout!(LogitBias as "LogitBias" { token, bias }),
        same_layout!(Penalties as "Penalties" { repetition, presence, frequency, prompt, reply }),
        same_layout!(SampleParams as "SampleParams" {
            output, forced, inverse_temperature, min_p, top_k, top_p, noise, top_logprobs, biases, penalties, edits, mask,
            top_n_sigma, xtc_threshold, spared
        }),
        same_layout!(TokenLogprob as "TokenLogprob" { token, logprob }),
        same_layout!(Sample as "Sample" { chosen, top }),
        same_layout!(List as "List<u32>" { offset, count }),
        same_layout!(Lists as "Step" { rows, blocks, outputs, draws, biases, penalized, masks, adapters, splits, partials }),
        same_layout!(LayerConstants as "LayerConstants" {
            frequencies, query_norm, key_norm, norm_epsilon, query_factor, query_beta, query_period
        }),
        same_layout!(GemmArguments as "GemmArguments" {
            nibbles, headers, bytes, row_scales, biases, activations, summaries, out, partial_sums, arrivals, rows,
            four_bit_rows, columns, tokens, epilogue, whole_tiles, split_tiles, splits, evicts_first, padding, expand
        }),
        same_layout!(Quantized as "Quantized" { activations, summaries }),
        same_layout!(TensorMaps as "TensorMaps" { nibbles, headers, bytes, activations }),
        same_layout!(Operands as "Adapters" { slots, slot_pairs, runs, shrunk, stride, matrix }),
        same_layout!(Shrink as "Shrink" { adapters, partial_sums, arrivals, first_block, blocks }),
        same_layout!(Expand as "Expand" { adapters, later_rows }),
        same_layout!(Prefetch as "Prefetch" { start, bytes, blocks }),
        same_layout!(Rows as "Rows" { values, count, columns, is_bf16, padding }),
        equal("sizeof(TokenSummary)", SUMMARY_BYTES),
        equal("OVERSHOOT", OVERSHOOT as usize),
        equal("HEADROOM * 1024", (HEADROOM * 1024.0) as usize),
        equal("sizeof(AdapterRun)", size_of::<AdapterRun>()),
        equal("OFFSET(AdapterRun, slot)", offset_of!(AdapterRun, slot)),
        equal("sizeof(Update)", size_of::<Update>()),
        equal("sizeof(Pairs)", size_of::<Pairs>()),
        equal("PIECE_TOKENS", PIECE_TOKENS),
        equal("STEP_COLUMNS", crate::gemm::arguments::STEP_COLUMNS),
        equal("BLOCK_TOKENS", BLOCK_TOKENS),
        equal("MAX_TOP_LOGPROBS", MAX_TOP_LOGPROBS),
        equal("SPAN", FEEDBACK_COLUMNS),
        equal("DRAWN", Row::DRAWN as usize),
        equal("NONE", SampleParams::FREE as usize),
        equal("NONE", KvSplit::NONE as usize),
        equal("STORE", Epilogue::Store as usize),
        equal("ADD", Epilogue::Add as usize),
        equal("GATE", Epilogue::Gate as usize),
        equal("GELU", Epilogue::Gelu as usize),
    ];
    compile(&assertions.concat()).unwrap_or_else(|error| panic!("{error}"));

    let refusal = compile(&equal("OFFSET(Row, slot)", 4)).unwrap_err().to_string();
    assert!(refusal.contains("static assertion failed"), "{refusal}");
}
