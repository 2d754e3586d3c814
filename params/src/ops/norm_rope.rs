//! The argument of the `norm_rope` kernel, which also appends to pools.

use super::row::{Destination, Slots, Transform, Width};
use super::slot_list::SlotList;
use crate::Divisor;
use crate::tensor::Rows;

/// The tokens that a warp has room for in shared memory, on their way to [the window](super::row::Known::Window).
pub const STAGES: u32 = 2;
/// A row of 512 channels, and its angles.
pub const STAGE_BYTES: u32 = 1024 + 256;

/// The argument of the `norm_rope` kernel.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct NormRopeArgs {
    /// The rows, in bf16.
    pub source: Rows,
    /// An `i32` for each token, if the transform has a table.
    pub positions: u64,
    /// Each token's slot in the destination. Without them a row keeps its index.
    pub slots: SlotList,
    /// What is done to a row.
    pub transform: Transform,
    /// Where it goes.
    pub destination: Destination,
    /// The destination's slots.
    pub cache: Slots,
    /// From one of a group's heads to the next: in the source, in the destination's data, and in its scales.
    pub step_bytes: [u64; 3],
    /// Tokens times `groups`; below 2^31.
    pub items: u32,
    /// Rows of a token.
    pub heads: u32,
    /// The groups that a token's heads are dealt to, in turn. The lanes of a row take one group.
    pub groups: Divisor,
    /// Tokens in each index of the source's outer dimension.
    pub tokens: Divisor,
    /// Channels in a row.
    pub width: Width,
    /// The most heads in a group. For [`Known::Window`](super::row::Known::Window), the tokens of a warp: at most 32.
    pub steps: u32,
    /// Whether 64 more channels follow, which go unchanged to a record of [`Format::V32`](crate::kv::Format::V32).
    pub has_tail: bool,
}
