//! The mathematics of attention, which every kernel shares.

pub mod combine;
pub mod coords;
pub mod fp4;
pub mod fp8;
pub mod fragment;
pub mod head_scale;
pub mod mask;
pub mod per_head;
pub mod rope;
pub mod score_mod;
pub mod scores;
pub mod softmax;
