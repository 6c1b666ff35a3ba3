//! Checks of the options of a layer.

use mkml_flywheel::{Architecture, Layer, QueryScale, Role, Rotary};

use super::harness::{Check, Pair};
use super::{attention, linear};
use crate::{AttentionParams, Device, Result, random};

/// Between them they have every option, and differ from the model's first layer in their windows.
pub fn varied_layers(architecture: &Architecture) -> Vec<Layer> {
    let rope = Rotary::Yarn {
        theta: 1e4,
        factor: 8.0,
        low_turns: 1.0,
        high_turns: 4.0,
        original_positions: 32.0,
        truncate: true,
        attention_factor: 1.1,
    };
    let scaled = Layer {
        window: if architecture.layers()[0].window.is_some() { None } else { Some(40) },
        rope: Some(rope),
        query_scale: Some(QueryScale::new(0.2, 24)),
        qk_norm: true,
        biases: Vec::new(),
    };
    let unturned = Layer { window: Some(33), biases: Role::LAYER.into(), ..Layer::default() };
    vec![scaled, unturned]
}

/// Leaves the device's last layer configured as this one.
pub(super) fn checks<D: Device>(pair: &mut Pair<D>, layer: &Layer) -> Result<Vec<Check>> {
    let qk_norm = layer.qk_norm.then(|| random::qk_norm(&mut pair.rng, &pair.shape));
    let params = AttentionParams::new(&pair.shape, layer, qk_norm)?;
    let last = pair.shape.layers - 1;
    pair.device.configure_attention(last, &params)?;
    pair.reference.configure_attention(last, &params)?;

    let mut checks = attention::checks(pair)?;
    for check in &mut checks {
        check.name = format!("{}, {}", check.name, attention_options(layer));
    }
    for &role in &layer.biases {
        checks.push(linear::with_biases(pair, role)?);
    }
    Ok(checks)
}

fn attention_options(layer: &Layer) -> String {
    let mut options = vec![match layer.rope {
        None => "no rope".into(),
        Some(Rotary::Yarn { .. }) => "YaRN".into(),
        Some(_) => "rope".into(),
    }];
    options.extend(layer.window.map(|window| format!("window {window}")));
    if layer.query_scale.is_some() {
        options.push("query scale".into());
    }
    if layer.qk_norm {
        options.push("QK norm".into());
    }
    options.join(", ")
}
