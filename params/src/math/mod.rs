//! Masks, score modifiers, the softmax and RoPE.

pub mod mask;
pub mod ranges;
pub mod rope;
pub mod score_mod;
pub mod softmax;
