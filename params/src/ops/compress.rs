//! The argument of the compressor's two kernels, and how its work is numbered.
//!
//! A call has room for a fixed number of entries, which the lengths on the device give to the sequences.

use super::row::{Destination, Slots, Transform, WARPS, Width};
use crate::pipeline::Batch;
use crate::tensor::{Memory, Rows};
use crate::{Divisor, Span};

/// Consecutive channels that a thread pools, or copies to a ring: 16 bytes of `f32`.
pub const CHANNELS: u32 = 4;
/// Consecutive tokens that a thread pools.
pub const TERMS: u32 = 8;
/// At ratio 128, the threads that share a channel. They are the whole CTA, which so has 32 channels.
pub const PARTS: u32 = 128 / TERMS;
/// Three `f32` for each of those channels from each part.
pub const SHARED_BYTES: u32 = 3 * 4 * 32 * PARTS;
/// The CTAs of the pooling kernel that share an SM, which leaves a thread 128 registers.
pub const CTAS_PER_SM: u32 = 4;
/// The loads that a thread has in flight while it copies to a ring.
pub const COPIES: u32 = 4;

/// The argument of both kernels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct CompressArgs {
    /// The call's tokens are its queries.
    pub batch: Batch,
    /// `kv` and `gate`, as `[sequence, token]`.
    pub inputs: [Rows; 2],
    /// `f32[ratio, columns]`.
    pub bias: u64,
    /// `[ring, row]`.
    pub state: Rows,
    /// An optional `i32` for each sequence: its ring.
    pub state_slots: u64,
    /// `[sequence]`.
    pub page_table: Rows,
    /// In the workspace, at ratio 128, each entry's pooled channels in `f32`.
    pub pooled: u64,
    /// Likewise, each entry's position and slot. One that does not exist has a slot past the pool.
    pub places: u64,
    /// What is done to a pooled row.
    pub transform: Transform,
    /// The pool.
    pub destination: Destination,
    /// Its slots.
    pub cache: Slots,
    /// Its pages.
    pub pages: u32,
    /// Columns of the page table.
    pub max_pages: u32,
    /// Rings in the state.
    pub rings: u32,
    /// Rows in a ring.
    pub ring_rows: Divisor,
    /// The CTAs that copy one sequence's tokens to its ring.
    pub ring_ctas: Divisor,
    /// The entries that the call has room for.
    pub entries: u32,
    /// The room of each sequence, unless there is a `search_step`.
    pub entries_each: Divisor,
    /// 0, or a power of 32 whose 32-fold covers the batch. Then each sequence's room starts at [`Self::first_entry`].
    pub search_step: u32,
    /// Channels in an entry.
    pub width: Width,
    /// Whether the ratio is 4, and not 128.
    pub overlaps: bool,
    /// Whether the inputs are bf16, and not `f32`.
    pub is_bf16: bool,
}

/// One sequence of a call.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    /// Where its tokens lie in the inputs.
    pub rows: Span,
    /// Its tokens so far, those included. It may be fewer than those, whose first then have no position.
    pub len: u32,
    /// Its ring, which may be any value.
    pub ring: u32,
}

impl Sequence {
    /// The positions of the call's tokens.
    pub fn positions(self) -> Span {
        Span { start: self.len.saturating_sub(self.rows.len()), end: self.len }
    }

    /// The row of the inputs that holds one of those.
    pub fn row(self, position: u32) -> u32 {
        self.rows.end.wrapping_sub(self.len).wrapping_add(position)
    }
}

impl CompressArgs {
    /// The ratio is 2 to this power.
    pub fn ratio_bits(&self) -> u32 {
        if self.overlaps { 2 } else { 7 }
    }

    /// Columns of `kv` and of `gate`.
    pub fn columns(&self) -> u32 {
        self.width.dim() << u32::from(self.overlaps)
    }

    /// 2 to this power of warps pool an entry.
    pub fn warp_bits(&self) -> u32 {
        // A lane of the row pipeline has 16 channels, and a pooling warp 128, or its quarter of a CTA's 32.
        if self.overlaps { self.width.lane_bits - 3 } else { self.width.lane_bits + 1 }
    }

    /// The CTAs of the pooling kernel.
    pub fn pooling_ctas(&self) -> u32 {
        (self.entries << self.warp_bits()).div_ceil(WARPS)
    }

    /// The CTAs with which the second kernel starts, and which store entries. The others fill the rings.
    pub fn storing_ctas(&self) -> u32 {
        if self.overlaps { 0 } else { (self.entries << self.width.lane_bits).div_ceil(32 * WARPS) }
    }

    /// Where the room of a sequence starts, whose tokens start at `row`. It holds one entry more than they fill.
    pub fn first_entry(&self, sequence: u32, row: u32) -> u32 {
        (row >> self.ratio_bits()) + sequence
    }

    /// Reads a sequence's lengths and ring.
    ///
    /// # Safety
    /// It is one of the batch's.
    pub unsafe fn sequence(&self, index: u32, memory: impl Memory) -> Sequence {
        // SAFETY: each tensor that is given has an element for each sequence.
        let read = |tensor: u64| unsafe { memory.read_as::<i32>(tensor + 4 * u64::from(index)) };
        let len = read(self.batch.kv_lens);
        let ring = if self.state_slots == 0 { index } else { read(self.state_slots) as u32 };
        Sequence { rows: self.batch.queries(index, memory), len: len.max(0) as u32, ring }
    }
}
