//! The matrices that a decoder is made of.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a matrix does in the decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Query rows, then key rows, then value rows.
    Qkv,
    AttentionOut,
    /// Tiles of gate rows and of up rows, in turn.
    GateUp,
    Down,
    Head,
}

impl Role {
    pub const ALL: [Self; 5] = [Self::Qkv, Self::AttentionOut, Self::GateUp, Self::Down, Self::Head];
    pub const LAYER: [Self; 4] = [Self::Qkv, Self::AttentionOut, Self::GateUp, Self::Down];

    /// Whether the input is the RMS-normalized residual stream.
    pub fn is_normed(self) -> bool {
        matches!(self, Self::Qkv | Self::GateUp | Self::Head)
    }

    /// Whether a flywheel folder may give this role a second pass. A reward model may have one in any role.
    pub fn may_store_second_pass(self) -> bool {
        matches!(self, Self::AttentionOut | Self::Down | Self::Head)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Qkv => "qkv",
            Self::AttentionOut => "attention_out",
            Self::GateUp => "gate_up",
            Self::Down => "down",
            Self::Head => "head",
        })
    }
}
