//! What a step of a model would take on a card, by arithmetic.

use mkml_model::Step;

const Q4: f64 = 4.3;
/// With its second passes.
const S0: f64 = 8.3;

/// The rates that the kernels reach, or are expected to.
#[derive(Clone, Copy)]
pub struct Card {
    pub name: &'static str,
    /// For each of the layers' weights.
    bits: f64,
    bytes_per_second: f64,
    int8_operations_per_second: f64,
    /// What a layer's launches and small kernels take, however few the rows.
    layer_seconds: f64,
}

impl Card {
    /// The first two have the rates that others report. Hopper's are expected, and no card has checked them.
    pub const ALL: [Self; 4] = [
        Self::new("L40S", Q4, 750.0, 360.0, 27.0),
        Self::new("A100", S0, 1650.0, 500.0, 40.0),
        Self::new("H100", Q4, 2900.0, 1200.0, 30.0),
        Self::new("H200", Q4, 4300.0, 1200.0, 30.0),
    ];
    /// As its kernels were timed just before commit `47fa955`: a layer's GEMMs took 85.2 µs at 8 rows, and 1,558 at 1,024.
    pub const H200_AT_47FA955: Self = Self::new("H200 at 47fa955", Q4, 3510.0, 730.0, 22.0);

    /// In GB/s, TOP/s and µs.
    const fn new(name: &'static str, bits: f64, bandwidth: f64, int8: f64, layer: f64) -> Self {
        Self {
            name,
            bits,
            bytes_per_second: bandwidth * 1e9,
            int8_operations_per_second: int8 * 1e12,
            layer_seconds: layer / 1e6,
        }
    }

    pub fn profile(&self) -> &'static str {
        if self.bits == Q4 { "q4" } else { "s0" }
    }

    pub(super) fn in_q4(self) -> Self {
        Self { bits: Q4, ..self }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Model {
    layers: f64,
    hidden: f64,
    intermediate: f64,
    query_width: f64,
    kv_width: f64,
}

const VOCABULARY: f64 = 131_072.0;
/// The host's turn between two steps, where the second cannot be queued ahead.
const HOST_SECONDS: f64 = 1e-4;

impl Model {
    pub const MISTRAL_SMALL: Self =
        Self { layers: 40.0, hidden: 5120.0, intermediate: 32_768.0, query_width: 4096.0, kv_width: 1024.0 };
    pub const DRAFTER: Self =
        Self { layers: 24.0, hidden: 896.0, intermediate: 4864.0, query_width: 896.0, kv_width: 128.0 };

    pub fn seconds(&self, card: &Card, step: &Step, is_queued_ahead: bool) -> f64 {
        let Self { layers, hidden, intermediate, query_width, kv_width } = *self;
        let rows = step.rows.len() as f64;
        let outputs = step.outputs.len() as f64;
        let weights = layers * hidden * (2.0 * (query_width + kv_width) + 3.0 * intermediate);
        let head = if outputs > 0.0 { hidden * VOCABULARY } else { 0.0 };
        let reading = (weights * card.bits / 8.0 + head) / card.bytes_per_second;
        let multiplying = 2.0 * (rows * weights + outputs * head) / card.int8_operations_per_second;
        // The two overlap imperfectly: where they are equal, the GEMMs take 19% longer than either.
        let gemms = (reading.powi(4) + multiplying.powi(4)).powf(0.25);

        // A group reads its prompt once, and each of its rows a tail.
        let mut keys_read = 0;
        let mut keys_seen = 0;
        for group in &step.groups {
            let visible =
                step.rows[group.rows.range()].iter().map(|row| group.visible(row, None).map(|keys| keys.len()));
            keys_read += visible.clone().map(|[prompt, _]| prompt).fold(0, usize::max);
            keys_read += visible.clone().map(|[_, tail]| tail).sum::<usize>();
            keys_seen += visible.flatten().sum::<usize>();
        }
        // Attention is in f16, and reaches half of that ceiling.
        let attending = layers * 4.0 * query_width * keys_seen as f64 / (card.int8_operations_per_second / 4.0);
        let quantized_bytes = rows * (3.0 * intermediate + 5.0 * (2.0 * hidden + query_width));
        let other_bytes = layers * (4.0 * kv_width * keys_read as f64 + quantized_bytes) + outputs * 8.0 * VOCABULARY;
        let waiting = layers * card.layer_seconds + if is_queued_ahead { 0.0 } else { HOST_SECONDS };
        gemms + attending + other_bytes / card.bytes_per_second + waiting
    }
}
