//! Threads and shared memory of the Hopper kernels for values of 512 channels.

use crate::arch::{Footprint, SHARED_LIMIT};
use crate::attention::SparseTiling;
use crate::pipeline::layout::tile_bytes;

/// Query rows in a tile, and keys in a block.
pub const KEYS: u32 = 64;
/// Channels of Q that are kept in registers. Products reach only 128 of the QK warpgroup's, and the scores take 32.
pub const REGISTER_CHANNELS: u32 = 384;
/// What goes with a stage: its barriers, and what its loader found.
pub const NOTE_BYTES: u32 = 80;
/// Each row's rescale factor for a block, and its maximum and sum for a tile.
pub const ROW_NOTE_BYTES: u32 = 16 * KEYS;
/// For a stage of 656-byte rows: the mantissas of each row's four scales, and a word for each PV warp.
pub const MANTISSA_BYTES: u32 = 4 * (4 * KEYS + 8);
/// The tile that is being stored, the one being computed, and two that the loads may have reached.
pub const WORK_STAGES: u32 = 4;
/// One of them, with its barriers.
pub const WORK_BYTES: u32 = 80;

/// The items that the ring holds at once, wholly or in part.
pub const STAGES: u32 = 3;
/// The room for one *half* of an item: 256 channels.
const HALF_BYTES: u32 = tile_bytes(KEYS, 256);

/// Offsets into shared memory.
#[derive(Clone, Copy, Debug)]
pub struct SharedPlan {
    /// How many halves there is room for in the ring that Q, K and V all pass through. They come first.
    pub halves: u32,
    /// The channels from 512 on, of two items. Only `Q K^T` reads them, so they are free sooner than the halves.
    pub rotary: u32,
    /// The channels of Q that are not in registers.
    pub query_rest: u32,
    /// The probabilities of two blocks.
    pub probs: u32,
    /// Their notes.
    pub row_notes: u32,
    /// Each stage's mantissas, at 576 channels.
    pub mantissas: u32,
    /// The stages' notes.
    pub notes: u32,
    /// The queue of work.
    pub works: u32,
}

impl SharedPlan {
    /// The plan for Q and K of `qk_dim` channels.
    pub const fn new(qk_dim: u32) -> Self {
        let (rest_bytes, prob_bytes) = (tile_bytes(KEYS, qk_dim - REGISTER_CHANNELS), 2 * tile_bytes(KEYS, KEYS));
        let rotary_bytes = 2 * tile_bytes(KEYS, qk_dim - 512);
        let halves = (SHARED_LIMIT - rest_bytes - prob_bytes - rotary_bytes) / HALF_BYTES;
        let rotary = halves * HALF_BYTES;
        let query_rest = rotary + rotary_bytes;
        let probs = query_rest + rest_bytes;
        let row_notes = probs + prob_bytes;
        let mantissas = row_notes + 2 * ROW_NOTE_BYTES;
        let notes = mantissas + if qk_dim == 576 { STAGES * MANTISSA_BYTES } else { 0 };
        Self { halves, rotary, query_rest, probs, row_notes, mantissas, notes, works: notes + STAGES * NOTE_BYTES }
    }
}

/// A warpgroup that loads, one for the scores, and one for each half of the output.
pub const fn footprint(qk_dim: u32) -> Footprint {
    let shared_bytes = SharedPlan::new(qk_dim).works + WORK_STAGES * WORK_BYTES;
    assert!(shared_bytes <= SHARED_LIMIT);
    Footprint { threads: 4 * 128, shared_bytes, ctas_per_sm: 1 }
}

/// What the kernel for sparse KV of `qk_dim` channels can do.
pub const fn sparse_tiling(qk_dim: u32) -> SparseTiling {
    let [plain, fp8] = if qk_dim == 512 { [2500, 3150] } else { [2900, 3700] };
    SparseTiling {
        qk_dim,
        rows: 64,
        keys: KEYS,
        takes_maps: true,
        plain_clocks: Some(plain),
        fp8_clocks: Some(fp8),
        tile_clocks: 6000,
    }
}
