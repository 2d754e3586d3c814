//! The way of a row through the norm, RoPE, the Hadamard rotation and the encoder. It never leaves registers.
//!
//! A lane has two chunks of eight channels, one from each half of its row, so that every load and store of a warp is
//! contiguous. A row of 512 channels takes a warp, and one of 128 takes eight lanes. Either way RoPE's 64 channels are
//! the second chunks of the row's last eight lanes.
//!
//! All lanes of a warp must make each call, those without a row too.

mod encode;
mod lane;
mod scale;
mod transform;

pub use encode::{Place, store};
pub use lane::Lane;
pub use transform::{Angles, Weight, prefetch_weight, transform};
