//! How a fine-tune's config differs from its base's.

use mkml_flywheel::{Architecture, StoredArchitecture};

/// The tensors have the last word on vocabulary and tying, and the longest context changes no result.
pub(crate) fn config_difference(own: &Architecture, base: &Architecture) -> Option<String> {
    let ours = own.shape();
    let theirs = base.shape();
    let sizes = [
        ("num_hidden_layers", ours.layers, theirs.layers),
        ("hidden_size", ours.hidden, theirs.hidden),
        ("intermediate_size", ours.intermediate, theirs.intermediate),
        ("num_attention_heads", ours.heads, theirs.heads),
        ("num_key_value_heads", ours.kv_heads, theirs.kv_heads),
        ("head_dim", ours.head_dim, theirs.head_dim),
    ];
    if let Some((key, ours, theirs)) = sizes.into_iter().find(|(_, ours, theirs)| ours != theirs) {
        return Some(format!("{key} is {ours}, and not {theirs}"));
    }
    if ours.norm_epsilon != theirs.norm_epsilon {
        return Some(format!("rms_norm_eps is {}, and not {}", ours.norm_epsilon, theirs.norm_epsilon));
    }
    let index = own.layers().iter().zip(base.layers()).position(|(ours, theirs)| ours != theirs)?;
    let [ours, theirs] =
        [own, base].map(|model| serde_json::json!(StoredArchitecture::of(model))["layers"][index].take());
    let (key, value) = ours.as_object()?.iter().find(|(key, value)| theirs[key] != **value)?;
    Some(format!("the {key} of layer {index} is {value}, and not {}", theirs[key]))
}
